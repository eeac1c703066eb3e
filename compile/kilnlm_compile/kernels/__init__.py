"""Kernel templates. Those here serve every target; `cpu` and `gpu` hold the ones shaped for their hardware."""
