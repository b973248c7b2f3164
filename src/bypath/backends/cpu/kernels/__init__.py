"""The native code.

From the bottom up: `isa`, `memory`, `vectors`, `operands`, `tiles` and `rows` emit LLVM IR; `ffn`, `routing` and
`residual` make the `jobs`, in Numba; `threads` shares a job out; each mixer has a file; `forward` runs the stack.
`compiled` builds and caches the step, and apart from it the routines of each weight format, which `matmul` calls.

Kernels check no bounds, so the caller must. A token's result never depends on the other tokens in its step, or on the
number of threads: every sum has one order.
"""
