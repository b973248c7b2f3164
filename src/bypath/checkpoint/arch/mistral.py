"""Mistral: Llama with a sliding window."""

from bypath.checkpoint.arch.base import Architecture


class Mistral(Architecture):
    defaults = Architecture.defaults | {
        **{"intermediate_size": 14336, "num_key_value_heads": 8},
        **{"max_position_embeddings": 131072, "sliding_window": 4096},
    }
    renamed_fields = {"sliding_window": "attention_window"}


ARCHITECTURE = Mistral
