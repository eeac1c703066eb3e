"""Moves matrices that are already quantized into the artifact with their codes and scales as they are."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kilnlm_compile.formats import GROUP, Format, Quantized
from kilnlm_compile.mapping import Origins, Stack
from kilnlm_compile.weights import LayerWeights, Matrix, Weights


def keep_codes(weights: Weights, origins: Origins) -> tuple[Weights, Origins]:
    """Each matrix whose parts all have codes takes the widest of their formats."""

    def kept(matrix: Matrix) -> Matrix:
        parts = origins.matrices[matrix].parts
        formats = [part.coded.format for part in parts if part.coded]
        if len(formats) < len(parts):
            return matrix
        return as_stored(matrix, max(formats, key=lambda format: format.bits))

    stacks = {kept(matrix): stack for matrix, stack in origins.matrices.items()}
    return with_matrices(weights, kept), replace(origins, matrices=stacks)


def as_stored(matrix: Matrix, format: Format) -> Matrix:
    """Rotating it would mean rounding it again."""
    return replace(matrix, format=format, rotated=False, repacked=True)


def with_matrices(weights: Weights, change: Callable[[Matrix], Matrix]) -> Weights:
    layers = [LayerWeights(*map(change, layer)) for layer in weights.layers]
    return replace(weights, embedding=change(weights.embedding), layers=layers, head=change(weights.head))


def stored_rows(stack: Stack, rows: range, format: Format) -> Quantized:
    coded = [part.coded for part in stack.parts if part.coded]
    if stack.twin:
        stack.read(rows)  # Compares the two.
    codes = replace(stack, parts=[each.codes for each in coded], twin=None).read(rows)
    scales = replace(stack, parts=[each.scales for each in coded], twin=None).read(rows)
    return Quantized(format, codes.astype(np.int8).reshape(len(rows), -1, GROUP), scales.astype(np.float16))
