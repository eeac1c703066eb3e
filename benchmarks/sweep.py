"""Tunes the WGSL templates. `sweep.py build FILE` needs TVM; `sweep.py run FILE` needs a GPU and the base install."""

import gzip
import itertools
import json
import sys
from functools import partial
from pathlib import Path

# Rows by columns: a small model's matrices, a 1B model's, and a 7B model's.
SHAPES = [(576, 1536), (3072, 576), (2048, 8192), (6144, 4096), (4096, 14336), (28672, 4096)]
MATVEC_SHAPES = list(itertools.product((64, 128, 256, 512), (1, 2, 4)))
TILES = [
    (32, 16, 4, 2),
    (32, 32, 4, 4),
    (64, 32, 4, 4),
    (64, 64, 4, 4),
    (64, 64, 4, 8),
    (64, 64, 8, 8),
    (128, 64, 8, 8),
]


def build():
    from kilnlm_compile.suite import SuiteBuilder

    suite = SuiteBuilder()
    for add in (add_decode_products, add_prefill_products, add_attention):
        add(suite)
    return suite.finish()


def add_decode_products(suite):
    from kilnlm.plan import LARGE_WORKGROUPS, PACKED_DOT, SUBGROUPS
    from kilnlm_compile.formats import F16, Q4, Q6
    from kilnlm_compile.kernels.gpu.matvec import MatVec
    from kilnlm_compile.kernels.gpu.quad_matvec import PackedMatVec, QuadMatVec
    from kilnlm_compile.kernels.linear import Input
    from kilnlm_compile.suite import plain_product
    from kilnlm_compile.variants import product_variant

    forms = {MatVec: [], QuadMatVec: [SUBGROUPS], PackedMatVec: [SUBGROUPS, PACKED_DOT]}
    for format, (rows, columns) in [*((Q4, shape) for shape in SHAPES), (Q6, (49152, 576)), (F16, (6144, 4096))]:
        input = Input(columns, norm_eps=1e-5 if rows > columns else None, rotated=format.scaled)
        work, title = plain_product(format, rows, input), f"{format.name} {rows}x{columns} 1 tok"
        suite.add_stock(title, work, 1)
        for form, (threads, tiles) in itertools.product(forms if format.scaled else [MatVec], MATVEC_SHAPES):
            if threads * tiles <= 1024:
                needs = forms[form] + [LARGE_WORKGROUPS] * (threads > 256 or threads * tiles > 512)
                template = partial(form, threads=threads, tiles=tiles)
                variant = product_variant(f"{form.__name__} {threads}x{tiles}", work, template, needs=needs)
                suite.add_product(title, work, variant, 1)


def add_prefill_products(suite):
    from kilnlm.plan import F16, LARGE_WORKGROUPS, PACKED_DOT
    from kilnlm_compile.formats import Q4
    from kilnlm_compile.kernels.linear import Input
    from kilnlm_compile.suite import plain_product
    from kilnlm_compile.targets.gpu_variants import portable_product, tiled_product

    for (rows, columns), tokens in itertools.product(SHAPES[:4], (24, 100, 512)):
        work, title = plain_product(Q4, rows, Input(columns, rotated=True)), f"q4 {rows}x{columns} {tokens} tok"
        suite.add_stock(title, work, tokens)
        suite.add_product(title, work, portable_product(work, tokens), tokens)
        for tile, (name, needs) in itertools.product(TILES, {"f32": [], "f16": [F16], "int8": [PACKED_DOT]}.items()):
            large = [LARGE_WORKGROUPS] * (tile[0] + tile[1] > 128)
            suite.add_product(title, work, tiled_product(f"{name} {tile}", work, tokens, tile, *needs, *large), tokens)


def add_attention(suite):
    from kilnlm_compile.kernels.gpu.attention import DecodeAttention
    from kilnlm_compile.kernels.gpu.block_attention import PrefillAttention
    from kilnlm_compile.kernels.state import Heads
    from kilnlm_compile.variants import attention_variant

    for heads in (Heads(9, 3, 64), Heads(32, 8, 128)):
        title = f"{heads.queries} heads of {heads.dim}"
        for depth, *shape in itertools.product((100, 500, 1000, 4000), (64, 128, 256), (1, heads.group), (1, 8, 32)):
            variant = attention_variant(str(shape), heads, DecodeAttention(heads, *shape), splits=shape[2])
            suite.add_attention(f"{title} at {depth}", heads, variant, 1, depth)
        for depth, tokens in itertools.product((0, 3000), (16, 32)):
            variant = attention_variant(str(tokens), heads, PrefillAttention(heads, tokens))
            suite.add_attention(f"{title}, 512 tok at {depth}", heads, variant, 512, depth)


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
