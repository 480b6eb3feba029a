"""Kernels for x86 and Arm processors, written in Python and compiled by Numba."""
