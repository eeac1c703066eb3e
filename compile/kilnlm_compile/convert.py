"""Quantizes and packs the matrices, on every core and in bounded memory."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from kilnlm_compile import progress
from kilnlm_compile.formats import ROW_MULTIPLE, Format
from kilnlm_compile.mapping import Origins, Stack
from kilnlm_compile.quantize import quantize
from kilnlm_compile.shards import Tensor
from kilnlm_compile.weights import Matrix

# Rows are quantized independently, so a piece is made from strips small enough to keep many threads in little memory.
STRIP_WEIGHTS = 2**20


def convert_tensors(origins: Origins) -> Generator[Tensor, None, None]:
    """Yield the artifact's tensors, in an order that does not depend on the threads."""
    for vector, values in origins.vectors.items():
        yield Tensor(vector.name, values)
    total = sum(matrix.format.size(matrix.rows, matrix.columns) for matrix in origins.matrices)
    workers = os.cpu_count() or 1
    with progress.bar("Converting weights", total) as bar, ThreadPoolExecutor(workers) as pool:
        for name, strips in groupby(_queued_strips(origins.matrices, pool, 2 * workers), itemgetter(0)):
            piece = np.concatenate([strip.result() for _, strip in strips])
            bar.update(piece.nbytes)
            yield Tensor(name, piece)


def _queued_strips(
    matrices: dict[Matrix, Stack], pool: ThreadPoolExecutor, ahead: int
) -> Iterator[tuple[str, Future[NDArray[np.uint32]]]]:
    """Each strip with the name of its piece, keeping the pool only `ahead` strips in front of the reader."""
    queue: deque[tuple[str, Future[NDArray[np.uint32]]]] = deque()
    for matrix, stack in matrices.items():
        step = max(STRIP_WEIGHTS // matrix.columns // ROW_MULTIPLE, 1) * ROW_MULTIPLE
        for piece in matrix.pieces:
            for start in range(0, len(piece.rows), step):
                queue.append((piece.name, pool.submit(_pack, stack, piece.rows[start : start + step], matrix.format)))
                if len(queue) > ahead:
                    yield queue.popleft()
    yield from queue


def _pack(stack: Stack, rows: range, format: Format) -> NDArray[np.uint32]:
    return quantize(stack.read(rows), format).pack()
