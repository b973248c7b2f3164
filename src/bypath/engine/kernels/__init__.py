"""The native code, in Numba.

From the bottom up: `isa`, `memory`, `vectors`, `operands` and `tiles` emit LLVM IR; `matmul`, `attention`, `ffn` and
`residual` are the jobs; `threads` shares a job out; `forward` runs the stack; `entry` compiles and caches it all.

Kernels check no bounds, so the caller must. A token's result never depends on the other tokens in its step, or on the
number of threads: every sum has one order.
"""
