"""GGUF's quantised types as weight formats, with no loss. `types` has each one's bits, and `base` what they share."""
