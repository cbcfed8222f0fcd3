"""GEMM and attention for the GPUs before Ampere, whose tensor cores and packed arithmetic Triton does not reach.

These kernels are written for one thread, in LLVM IR, as CUDA C++ would be. They take the same `Gemm`, `Scores` and
epilogues as Triton's do.
"""
