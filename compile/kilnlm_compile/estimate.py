"""What a checkpoint would take on disk and in memory, worked out without its weights."""

from typing import Any

from kilnlm.errors import KilnError
from kilnlm.plan import Plan
from kilnlm_compile import progress
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import FORMATS, Format
from kilnlm_compile.pipeline import choose_format, context_length, with_kv_cache
from kilnlm_compile.readers.base import Source
from kilnlm_compile.repack import as_stored, with_matrices
from kilnlm_compile.source import locate
from kilnlm_compile.spec import KV_CACHES
from kilnlm_compile.weights import Matrix, Weights, describe_weights


def estimate(
    model: str, quant: str | None = None, context: int | None = None, kv_cache: str = KV_CACHES[0]
) -> dict[str, Any]:
    """The sizes are read off the plans that `compile_model` would make with these options."""
    source = locate(model)
    spec = with_kv_cache(read_spec(source.config), kv_cache)
    quant, repack = choose_format(source, quant, calibrate=None)
    context = context_length(context, spec)
    weights = describe_weights(spec, FORMATS[quant])
    if repack:
        weights = _as_stored(weights, FORMATS[quant], source)

    # TVM takes seconds to import, which a refused request should not wait for.
    from kilnlm_compile.targets import cpu, webgpu

    plan, _ = cpu.lower(spec, weights, context)
    weight_bytes = sum(buffer["bytes"] for buffer in plan["buffers"].values() if buffer["tensors"])
    targets = {"cpu": _memory(plan), "wasm": _memory(cpu.lower(spec, weights, context, shared=False)[0])}
    try:
        targets["webgpu"] = _memory(webgpu.lower(spec, weights, context)[0])
    except KilnError as error:
        targets["webgpu"] = {"error": str(error)}
    return {
        "name": source.name,
        "spec": spec.record(),
        "quant": quant,
        "context_length": context,
        "checkpoint_bytes": sum(source.files.sizes.get(name, 0) for name in source.weight_files()),
        "bytes": weight_bytes + _tokenizer_bytes(source),
        "weight_bytes": weight_bytes,
        "targets": targets,
    }


def _as_stored(weights: Weights, format: Format, source: Source) -> Weights:
    def kept(matrix: Matrix) -> Matrix:
        stored = source.stored_head_format() if matrix == weights.head else format
        return as_stored(matrix, stored) if stored and stored.scaled else matrix

    return with_matrices(weights, kept)


def _memory(plan: Plan) -> dict[str, Any]:
    sizes = {name: buffer["bytes"] for name, buffer in plan["buffers"].items()}
    cache = sum(size for name, size in sizes.items() if name.startswith("cache."))
    return {"memory_bytes": sum(sizes.values()), "cache_bytes": cache}


def _tokenizer_bytes(source: Source) -> int:
    """A config alone is enough to size a model."""
    try:
        return sum(map(len, source.tokenizer().files.values()))
    except KilnError as error:
        progress.say(f"Warning: the sizes leave out the tokenizer. {error}")
        return 0
