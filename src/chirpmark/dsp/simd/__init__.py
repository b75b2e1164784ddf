"""Explicit SIMD for Numba kernels."""
