"""The torch model behind the engine: for CUDA, MPS, and any CPU that the kernels do not cover."""
