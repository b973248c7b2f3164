"""The native code.

From the bottom up: `isa`, `memory`, `vectors`, `operands`, `tiles` and `rows` emit LLVM IR; `attention`, `ffn`,
`routing`, `pools` and `residual` are the jobs, in Numba; `threads` shares a job out; `forward` runs the stack.
`compiled` builds and caches the step, and apart from it the routines of each weight format, which `matmul` calls.

Kernels check no bounds, so the caller must. A token's result never depends on the other tokens in its step, or on the
number of threads: every sum has one order.
"""
