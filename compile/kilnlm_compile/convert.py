"""Quantizes and packs the matrices, on every core and in bounded memory."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from kilnlm_compile import progress
from kilnlm_compile.calibration.forward import input_moments
from kilnlm_compile.formats import ROW_MULTIPLE
from kilnlm_compile.mapping import Origins, Stack
from kilnlm_compile.quantize import Floats
from kilnlm_compile.rounding import Rounding
from kilnlm_compile.shards import Tensor
from kilnlm_compile.spec import Spec
from kilnlm_compile.weights import Matrix, Weights

# Rows are quantized independently, so a piece is made from strips small enough to keep many threads in little memory.
STRIP_WEIGHTS = 2**20
# With feedback, columns go one at a time, and only a tall strip makes each turn worth its overhead.
FEEDBACK_STRIP_ROWS = 2048

Job = tuple[str, Future[NDArray[Any]]]
"""A tensor's name, and one strip of it."""


def convert_tensors(
    origins: Origins, spec: Spec, weights: Weights, texts: list[list[int]] | None, title: str = "Converting weights"
) -> Generator[Tensor, None, None]:
    """Yield the artifact's tensors, calibrated on `texts` if there are any. No byte depends on the threads."""
    yield Tensor(weights.rope.name, origins.rope)
    total, workers = sum(matrix.size for matrix in weights.matrices), os.cpu_count() or 1
    with progress.bar(title, total, "B") as bar, threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        moments = input_moments(origins, spec, weights, texts, pool) if texts else None

        def jobs() -> Iterator[Job]:
            for matrix in weights.matrices:
                inputs = next(moments) if moments and matrix.rotated else None
                yield from _matrix_jobs(matrix, origins.matrices[matrix], inputs, matrix == weights.embedding, pool)

        for name, strips in groupby(_ahead(jobs(), 2 * workers), itemgetter(0)):
            values = np.concatenate([strip.result() for _, strip in strips])
            bar.update(values.nbytes if values.ndim > 1 else 0)
            yield Tensor(name, values)


def _matrix_jobs(matrix: Matrix, stack: Stack, inputs: Floats | None, embeds: bool, pool: Executor) -> Iterator[Job]:
    step = max(STRIP_WEIGHTS // matrix.columns // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    rounding = Rounding(matrix.format)
    if matrix.rotated:
        strips = map(stack.read, _strips(range(matrix.rows), step))
        rounding = Rounding.rotating(matrix.format, strips, inputs)
    if matrix.gain:
        yield matrix.gain.name, pool.submit(np.full, matrix.columns, stack.norm * rounding.input_gain(), np.float32)
    if embeds and matrix.rotated:
        yield matrix.row_gain.name, pool.submit(np.asarray, rounding.input_gain(), np.float32)
    for piece in matrix.pieces:
        for rows in _strips(piece.rows, FEEDBACK_STRIP_ROWS if rounding.feedback else step):
            yield piece.name, pool.submit(_pack, stack, rows, rounding)


def _strips(rows: range, step: int) -> list[range]:
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _ahead(jobs: Iterator[Job], count: int) -> Iterator[Job]:
    """Keeps the pool only `count` jobs in front of the reader."""
    queue: deque[Job] = deque()
    for job in jobs:
        queue.append(job)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _pack(stack: Stack, rows: range, rounding: Rounding) -> NDArray[np.uint32]:
    return rounding.apply(stack.read(rows)).pack()
