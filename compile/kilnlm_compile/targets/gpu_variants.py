"""The variants of each operator in WGSL, of which CUDA has the portable ones too.

Their shapes come from `benchmarks/sweep.py`'s results on an H100.
"""

from collections.abc import Iterator
from functools import partial

from kilnlm.plan import F16, LARGE_WORKGROUPS, PACKED_DOT, SUBGROUPS
from kilnlm_compile.kernels.builder import Template
from kilnlm_compile.kernels.gpu.attention import DecodeAttention
from kilnlm_compile.kernels.gpu.block_attention import PrefillAttention
from kilnlm_compile.kernels.gpu.matmul import MatMul
from kilnlm_compile.kernels.gpu.matvec import MatVec
from kilnlm_compile.kernels.gpu.packed_matmul import Pack, PackedMatMul
from kilnlm_compile.kernels.gpu.quad_matvec import PackedMatVec, QuadMatVec
from kilnlm_compile.kernels.gpu.transform import Transform
from kilnlm_compile.kernels.linear import Linear
from kilnlm_compile.kernels.state import Heads
from kilnlm_compile.operators import Bounds
from kilnlm_compile.variants import Product, Variant, attention_variant, product_variant

# Up to this many tokens, unpacking the weights again for each beats tiles that are too few to fill a GPU.
FEW_TOKENS = 32
SOME_TOKENS = 128
SPLITS, FEW_SPLITS = 32, 8
# Up to this context, one workgroup a head beats splitting it and paying for another launch.
SHORT_CONTEXT = 512
# Up to this many columns, 128 threads have a group each, four to a group.
NARROW = 1024

# Besides the portable ones. A page downloads every variant, so it gets only one for each feature.
# Apple's GPUs have no instruction for the packed dot product.
OFFERED = {
    "webgpu": {"subgroup", "int8", "f16"},
    "vulkan": {"subgroup", "int8", "int8-wide", "f16", "few-splits"},
    "metal": {"subgroup", "subgroup-wide", "f16", "wide", "few-splits"},
}


def product_variants(target: str, work: Product, tokens: int) -> list[Variant]:
    others = _matvecs(work) if tokens <= FEW_TOKENS else _matmuls(work, tokens)
    return [portable_product(work, tokens), *(variant for variant in others if variant.name in OFFERED[target])]


def attention_variants(target: str, heads: Heads, bounds: Bounds) -> list[Variant]:
    variants = [portable_attention(heads, bounds)]
    if "few-splits" in OFFERED[target] and bounds.rows <= FEW_TOKENS and bounds.context > SHORT_CONTEXT:
        # For a GPU with few cores, or a step with several tokens.
        template = DecodeAttention(heads, 256, together=2 - heads.group % 2, splits=FEW_SPLITS)
        variants.append(attention_variant("few-splits", heads, template, splits=FEW_SPLITS, rows=bounds.rows))
    return variants


def portable_product(work: Product, tokens: int) -> Variant:
    if tokens <= FEW_TOKENS:
        return product_variant("portable", work, _portable_matvec)
    return tiled_product("portable", work, tokens, (32, 16, 4, 2) if tokens <= SOME_TOKENS else (64, 64, 4, 8))


def portable_attention(heads: Heads, bounds: Bounds) -> Variant:
    if bounds.rows > FEW_TOKENS:
        return attention_variant("portable", heads, PrefillAttention(heads))
    if bounds.context <= SHORT_CONTEXT:
        template = DecodeAttention(heads, threads=256)
    # With heads enough to fill a GPU, a workgroup takes a whole group and reads each key once.
    elif heads.queries >= 32 and 1 < heads.group <= 4:
        template = DecodeAttention(heads, threads=128, together=heads.group, splits=SPLITS)
    else:
        template = DecodeAttention(heads, threads=256, splits=SPLITS)
    return attention_variant("portable", heads, template, splits=template.splits, rows=bounds.rows)


Tile = tuple[int, int, int, int]
"""Rows and tokens of a workgroup, then of a thread."""


def tiled_product(name: str, work: Product, tokens: int, tile: Tile, *needs: str) -> Variant:
    """The features that it may use decide its arithmetic."""
    if PACKED_DOT in needs:
        pack = Pack(work.input)
        prepare = pack, pack.words(tokens)
        return product_variant(name, work, lambda op: PackedMatMul(op, *tile), prepare=prepare, needs=needs)
    transform = (Transform(work.input), tokens * work.input.columns) if work.input.has_gain else None
    return product_variant(name, work, lambda op: MatMul(op, *tile, half=F16 in needs), prepare=transform, needs=needs)


def _portable_matvec(op: Linear) -> Template:
    # Two tiles share the input's loads, if there are rows to spare.
    return MatVec(op, threads=256 if op.input.columns > NARROW else 128, tiles=2 if op.rows > 4096 else 1)


def _matvecs(work: Product) -> Iterator[Variant]:
    # An f16 matrix has no rotation to share, and its product is bound by memory as it is.
    if not work.format.scaled:
        return
    threads, tall = 256 if work.input.columns > NARROW else 128, work.rows > 8192
    forms = {
        "subgroup": (QuadMatVec, (threads, 2 if tall else 1), [SUBGROUPS]),
        "int8": (PackedMatVec, (128, 4) if tall else (threads, 1), [SUBGROUPS, PACKED_DOT]),
    }
    for name, (form, (threads, tiles), needs) in forms.items():
        yield product_variant(name, work, partial(form, threads=threads, tiles=tiles), needs=needs)
        if work.input.columns > 2 * NARROW:
            wide = partial(form, threads=512, tiles=2)
            yield product_variant(f"{name}-wide", work, wide, needs=[*needs, LARGE_WORKGROUPS])


def _matmuls(work: Product, tokens: int) -> Iterator[Variant]:
    some = tokens <= SOME_TOKENS
    if work.format.scaled:
        small = some and work.rows < 4096
        yield tiled_product("int8", work, tokens, (32, 32, 4, 4) if small else (64, 64, 4, 8), PACKED_DOT)
    if not some:
        # Only a norm keeps an input within f16's range.
        if work.input.norm_eps is not None:
            yield tiled_product("f16", work, tokens, (64, 64, 4, 8), F16)
        yield tiled_product("wide", work, tokens, (128, 64, 8, 8), LARGE_WORKGROUPS)
