"""Finding, reading and importing checkpoints. `source` and `tokenizer` import neither torch nor transformers."""
