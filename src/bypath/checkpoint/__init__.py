"""Finding, importing and saving checkpoints. `source`, `tokenizer` and `chat` import no torch or transformers."""
