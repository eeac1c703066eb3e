"""Templates for NVIDIA's tensor cores."""
