"""The devices, a folder each. Each implements the protocol in `engine/backend.py`."""
