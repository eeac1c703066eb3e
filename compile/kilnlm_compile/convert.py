"""Quantizes and packs the matrices, on every core and in bounded memory."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from kilnlm.devices import cpu
from kilnlm_compile import progress
from kilnlm_compile.calibration.forward import observe
from kilnlm_compile.formats import ROW_MULTIPLE
from kilnlm_compile.mapping import Origins
from kilnlm_compile.quantize import Floats
from kilnlm_compile.repack import stored_rows
from kilnlm_compile.rounding import Evidence, Rounding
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
    yield from (Tensor(vector.name, origins.vectors[vector]) for vector in weights.vectors)
    total, workers = sum(matrix.size for matrix in weights.matrices), cpu.default_threads()
    with progress.bar(title, total, "B") as bar, threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        if texts:
            jobs = _calibrated_jobs(origins, weights, observe(origins, spec, weights, texts, pool), pool)
        else:
            jobs = (job for matrix in weights.matrices for job in _matrix_jobs(origins, weights, matrix, None, pool))
        for name, strips in groupby(_ahead(jobs, 2 * workers), itemgetter(0)):
            values = np.concatenate([strip.result() for _, strip in strips])
            bar.update(values.nbytes if values.ndim > 1 else 0)
            yield Tensor(name, values)


def _calibrated_jobs(
    origins: Origins, weights: Weights, observer: Generator[Evidence, Floats, None], pool: Executor
) -> Iterator[Job]:
    """Each matrix has to be finished before the next one's input is known."""
    if weights.embedding != weights.head:
        yield from _matrix_jobs(origins, weights, weights.embedding, None, pool)
    evidence = next(observer)
    for matrix in chain.from_iterable(weights.layers):
        rounded = np.empty((matrix.rows, matrix.columns), np.float32)
        jobs = list(_matrix_jobs(origins, weights, matrix, evidence, pool, rounded))
        for _, strip in jobs:
            strip.result()
        yield from jobs
        evidence = observer.send(rounded)
    observer.close()
    yield from _matrix_jobs(origins, weights, weights.head, evidence, pool)


def _matrix_jobs(
    origins: Origins,
    weights: Weights,
    matrix: Matrix,
    evidence: Evidence | None,
    pool: Executor,
    rounded: Floats | None = None,
) -> Iterator[Job]:
    """The jobs also fill in `rounded`, with the matrix that the artifact in effect multiplies by."""
    stack, step = origins.matrices[matrix], max(STRIP_WEIGHTS // matrix.columns // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    rounding = Rounding(matrix.format)
    if matrix.rotated:
        rounding = Rounding.rotating(matrix.format, map(stack.read, _strips(range(matrix.rows), step)), evidence)

    def pack(rows: range) -> NDArray[np.uint32]:
        strip = stored_rows(stack, rows, matrix.format) if matrix.repacked else rounding.apply(stack.read(rows), rows)
        if rounded is not None:
            rounded[rows.start : rows.stop] = rounding.restore(strip)
        return strip.pack()

    if matrix.gain:
        yield matrix.gain.name, pool.submit(np.full, matrix.columns, stack.norm * rounding.input_gain(), np.float32)
    if matrix == weights.embedding and matrix.rotated:
        yield matrix.row_gain.name, pool.submit(np.asarray, rounding.input_gain(), np.float32)
    for piece in matrix.pieces:
        for rows in _strips(piece.rows, FEEDBACK_STRIP_ROWS if rounding.feedback else step):
            yield piece.name, pool.submit(pack, rows)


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
