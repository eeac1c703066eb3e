"""The compiler, from checkpoint to artifact."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kilnlm.artifact import FORMAT_VERSION, MANIFEST_FILE, Artifact, Manifest, artifact_files
from kilnlm.corpus import read_text
from kilnlm.errors import KilnError
from kilnlm.jsonfile import json_bytes
from kilnlm.staging import staged_folder
from kilnlm.template_files import find_template
from kilnlm_compile import progress
from kilnlm_compile.calibration.texts import user_texts, written_texts
from kilnlm_compile.convert import convert_tensors
from kilnlm_compile.families import read_spec
from kilnlm_compile.formats import FORMATS, Q4
from kilnlm_compile.generation import sampling_defaults, stop_strings, stop_token_ids
from kilnlm_compile.mapping import map_tensors
from kilnlm_compile.readers.base import Source
from kilnlm_compile.repack import keep_codes
from kilnlm_compile.source import locate
from kilnlm_compile.spec import KV_CACHES, Spec
from kilnlm_compile.targets import DEFAULT_TARGETS, build_target, check_targets
from kilnlm_compile.tokenizer import within_vocabulary
from kilnlm_compile.weights import Weights, describe_weights
from kilnlm_compile.writer import ArtifactWriter

DEFAULT_CONTEXT = 4096
# A token of prompt and a token of reply.
MIN_CONTEXT = 2
# Wider formats lose too little for calibration to be worth its time, and larger models would take more than minutes.
MAX_CALIBRATED_BITS = 4
MAX_CALIBRATED_PARAMETERS = 500_000_000


def compile_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    targets: Sequence[str] = DEFAULT_TARGETS,
    quant: str | None = None,
    context: int | None = None,
    kv_cache: str = KV_CACHES[0],
    platforms: Sequence[str] | None = None,
    calibrate: bool | None = None,
    calibration_text: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
) -> Artifact:
    """Compile a hub id, a folder or a GGUF file. The steps run from quick to slow, so that most errors come at once."""
    targets = sorted(set(targets))
    check_targets(targets, platforms)
    if calibration_text is not None and calibrate is False:
        raise KilnError("A calibration text was given, but calibration is turned off.")
    text = None if calibration_text is None else read_text(Path(calibration_text))
    calibrate = True if text is not None else calibrate

    with staged_folder(Path(output), artifact_files) as folder:
        source = locate(os.fspath(model), None if lora is None else os.fspath(lora))
        config, generation = source.config, source.generation()
        spec = with_kv_cache(read_spec(config), kv_cache)
        quant, repack = choose_format(source, quant, calibrate)
        context = context_length(context, spec)
        tokenizer = source.tokenizer()
        if chat_template is not None:
            tokenizer = tokenizer.with_templates({"default": find_template(chat_template, tokenizer.templates)})
        tokenizer = within_vocabulary(tokenizer, spec.vocab_size, config)
        spec = replace(spec, tokenizer_size=tokenizer.size if tokenizer.size < spec.vocab_size else None)
        stops = stop_token_ids([config, generation], tokenizer, spec.vocab_size)
        sampling = sampling_defaults(generation)

        texts = None if text is None else user_texts(text, spec, tokenizer)

        weights = describe_weights(spec, FORMATS[quant])
        origins = map_tensors(source.checkpoint(), spec, weights)
        if repack:
            weights, origins = keep_codes(weights, origins)

        writer = ArtifactWriter(folder)
        writer.add_files(tokenizer.files)
        for target in targets:
            progress.say(f"Building {target} kernels")
            writer.add_files(build_target(target, spec, weights, context, platforms))
        if not texts and (_calibrates_by_default(quant, weights) if calibrate is None else calibrate):
            with closing(convert_tensors(origins, spec, weights, None, "Making a draft")) as draft:
                # So that the weights are the same whatever the cache.
                texts = written_texts(replace(spec, kv_cache=KV_CACHES[0]), weights, tokenizer, draft)
        with closing(convert_tensors(origins, spec, weights, texts)) as tensors:
            writer.add_tensors(tensors)

        manifest = Manifest(
            format=FORMAT_VERSION,
            name=source.name,
            spec=spec.record(),
            quant=quant,
            calibrated=texts is not None,
            context_length=context,
            stop_token_ids=stops,
            stop_strings=stop_strings([config, generation], tokenizer),
            special_tokens=tokenizer.special_tokens,
            sampling=sampling,
            targets=targets,
            files=writer.files,
            tensors=writer.tensors,
        )
        (folder / MANIFEST_FILE).write_bytes(json_bytes(manifest))
    return Artifact.open(output)


def choose_format(source: Source, quant: str | None, calibrate: bool | None) -> tuple[str, bool]:
    """The format, and whether the checkpoint's codes are kept."""
    if quant is not None and quant not in FORMATS:
        raise KilnError(f"There is no weight format {quant!r}. Choose from {', '.join(FORMATS)}.")
    stored = source.stored_format()
    format = FORMATS[quant] if quant else stored or Q4
    if calibrate and not format.scaled:
        raise KilnError(f"{format.name} is not quantized, so there is nothing to calibrate.")
    if calibrate and format == stored:
        raise KilnError(f"{source.name} is in {format.name} already, so there is nothing to calibrate.")
    return format.name, format == stored


def _calibrates_by_default(quant: str, weights: Weights) -> bool:
    if FORMATS[quant].bits > MAX_CALIBRATED_BITS or any(matrix.repacked for matrix in weights.matrices):
        return False
    parameters = sum(matrix.rows * matrix.columns for matrix in weights.matrices)
    if parameters > MAX_CALIBRATED_PARAMETERS:
        progress.say(
            f"Rounding without calibration, which would be slow for {parameters / 1e9:.1f} billion parameters. "
            "--calibrate asks for it, and loses less."
        )
    return parameters <= MAX_CALIBRATED_PARAMETERS


def with_kv_cache(spec: Spec, kv_cache: str) -> Spec:
    if kv_cache not in KV_CACHES:
        raise KilnError(f"There is no KV cache format {kv_cache!r}. Choose from {', '.join(KV_CACHES)}.")
    return replace(spec, kv_cache=kv_cache)


def context_length(requested: int | None, spec: Spec) -> int:
    if requested is None:
        return min(spec.max_positions, DEFAULT_CONTEXT)
    if not MIN_CONTEXT <= requested <= spec.max_positions:
        raise KilnError(f"The context must be {MIN_CONTEXT} to {spec.max_positions} for this model, not {requested}.")
    return requested
