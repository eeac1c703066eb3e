"""Counts the bytes of weights and cache that launches have to read. Activations are left out."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse

from kilnlm.plan import Launch, Plan, is_lookup


def bytes_read(plan: Plan, launches: Iterable[Launch], lengths: Sequence[int]) -> int:
    """For one step, whose sequences have these lengths at its end."""
    total, limits = 0, plan["state"]
    # A lookup binds the whole table, and reads a row.
    for launch in filterfalse(is_lookup, launches):
        for name, written in zip(launch["buffers"], plan["kernels"][launch["kernel"]]["writes"], strict=True):
            buffer = plan["buffers"][name]
            if buffer["tensors"]:
                total += buffer["bytes"]
            elif "page_bytes" in buffer and not written:
                seen = sum(min(length, limits["window"]) if buffer.get("sliding") else length for length in lengths)
                total += seen * buffer["page_bytes"] // limits["page_size"]
    return total


def bytes_per_token(plan: Plan, lengths: Sequence[int]) -> float:
    """Of decoding sequences of these lengths together, if a step reads everything once."""
    launches = (*plan["stages"]["layers"][0]["launches"], *plan["stages"]["head"][0]["launches"])
    return bytes_read(plan, launches, lengths) / len(lengths)
