"""One plan folded into a stock dense model, as a transformers folder or a GGUF file."""
