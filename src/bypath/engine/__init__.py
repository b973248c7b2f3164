"""The native CPU engine. Nothing here imports torch, except `pack` when a model is first seen."""
