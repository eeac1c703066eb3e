"""Readers of checkpoint formats. Each presents its model as transformers would have saved it."""
