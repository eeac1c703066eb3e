"""Kernels for processors with SIMD registers."""
