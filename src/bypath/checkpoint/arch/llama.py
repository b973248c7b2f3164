"""Llama, and the many models that take its shape, such as SmolLM2."""

from bypath.checkpoint.arch.base import Architecture

ARCHITECTURE = Architecture
