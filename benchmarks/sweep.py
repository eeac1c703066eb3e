"""Tunes the WGSL templates. `sweep.py build FILE` needs TVM; `sweep.py run FILE` needs a GPU and the base install."""

import gzip
import itertools
import json
import sys
from pathlib import Path

# Rows by columns: a small model's matrices, a 1B model's, and a 7B model's.
SHAPES = [(576, 1536), (3072, 576), (2048, 8192), (6144, 4096), (4096, 14336), (28672, 4096)]


def build():
    from dataclasses import replace

    from kilnlm_compile.formats import F16, Q4, Q6
    from kilnlm_compile.kernels.gpu.attention import DecodeAttention, PrefillAttention
    from kilnlm_compile.kernels.gpu.matmul import MatMul
    from kilnlm_compile.kernels.gpu.matvec import MatVec
    from kilnlm_compile.kernels.state import Heads
    from kilnlm_compile.suite import MAX_CONTEXT, SuiteBuilder, plain_product

    suite = SuiteBuilder()
    for format, (rows, columns) in [*((Q4, shape) for shape in SHAPES), (Q6, (49152, 576)), (F16, (6144, 4096))]:
        op, work = plain_product(format, rows, columns), f"{format.name} {rows}x{columns}"
        suite.add_stock(f"{work} 1 tok", op, 1)
        op = replace(op, input=replace(op.input, norm_eps=1e-5 if rows > columns else None, rotated=format.scaled))
        for shape in itertools.product((64, 128, 256), (1, 2, 4)):
            if shape[0] * shape[1] <= 768:
                suite.add_product(f"{work} 1 tok", str(shape), MatVec(op, *shape), op, 1)
    tiles = [(32, 16, 4, 2, 32), (16, 16, 4, 1, 32), (16, 32, 4, 1, 32), (32, 32, 4, 2, 32), (32, 32, 4, 4, 32)]
    tiles += [(64, 32, 4, 4, 32), (64, 64, 4, 4, 32), (64, 64, 8, 4, 32), (64, 64, 4, 8, 32), (64, 64, 8, 8, 32)]
    tiles += [(64, 64, 8, 8, 16), (128, 64, 8, 8, 16), (64, 128, 8, 8, 16), (128, 128, 8, 8, 16), (128, 64, 8, 4, 16)]
    for (rows, columns), tokens in itertools.product(SHAPES[:4], (8, 48, 512)):
        op, work = plain_product(Q4, rows, columns), f"q4 {rows}x{columns} {tokens} tok"
        suite.add_stock(work, op, tokens)
        suite.add_product(work, "matvec", MatVec(op, 128, 1), op, tokens)
        for tile in tiles:
            suite.add_product(work, str(tile), MatMul(op, *tile), op, tokens)
    for heads in (Heads(9, 3, 64), Heads(32, 8, 128)):
        sizes = {"cache": MAX_CONTEXT * heads.kv * heads.dim * 4, "queries": 2**24, "out": 2**24}
        for depth in (100, 500, 1000, 4000):
            for shape in itertools.product((64, 128, 256), (1, heads.group), (1, 8, 32)):
                suite.add(f"{heads} at {depth}", str(shape), DecodeAttention(heads, *shape), sizes, 1, depth)
        for tokens, depth in itertools.product((16, 32), (0, 3000)):
            suite.add(f"{heads} 512 tok at {depth}", str(tokens), PrefillAttention(heads, tokens), sizes, 512, depth)
    return suite.finish()


def run(suite):
    from kilnlm.bench.kernels import time_suite

    adapter, timings = time_suite(suite, repeats=3)
    print(adapter)
    for work, group in itertools.groupby(timings, lambda timing: timing["work"]):
        ranked = sorted(group, key=lambda timing: timing["microseconds"])
        print(f"{work}:", "; ".join(f"{t['variant']} {t['microseconds']:.1f}" for t in ranked))


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    if command == "build":
        path.write_bytes(gzip.compress(json.dumps(build()).encode(), 3))
    else:
        run(json.loads(gzip.decompress(path.read_bytes())))
