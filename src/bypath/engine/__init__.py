"""The native CPU engine. Only `pack` and `quantise` import torch, when a model is first seen."""
