"""Kernels for NVIDIA GPUs, in Triton. Matrix products stay with cuBLAS."""
