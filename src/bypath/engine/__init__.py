"""Requests in, tokens out, on any device. All that this package knows of a device is in `backend`."""
