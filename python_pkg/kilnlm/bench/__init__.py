"""Benchmarks: a whole model, a peer beside it, and single kernels."""
