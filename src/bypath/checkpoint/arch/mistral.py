"""Mistral: Llama with a sliding window. Within the window the two are the same, and a longer context is refused."""

from bypath.checkpoint.arch.base import Architecture


class Mistral(Architecture):
    renamed_fields = {"sliding_window": "attention_window"}


ARCHITECTURE = Mistral
