"""Chooses among a plan's kernel variants on the device that will run them."""
