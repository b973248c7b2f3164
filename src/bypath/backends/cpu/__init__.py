"""The native backend: packed weights, an expert cache, and kernels compiled by Numba. A warm start needs no torch."""
