"""Finds out what each matrix is multiplied by, so that its rounding errors can be steered where they matter least."""
