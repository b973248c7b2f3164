"""Ways out: a model as a stock transformers folder, a GGUF file, a reference format, or with its own code."""
