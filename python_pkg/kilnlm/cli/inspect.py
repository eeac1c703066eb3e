"""`kilnlm inspect`: describes an artifact, or the one that a checkpoint would give."""

import argparse
import json
import reprlib
from collections import Counter
from typing import TYPE_CHECKING, Any

from kilnlm.cli.arguments import Subparsers
from kilnlm.cli.compiler import is_artifact
from kilnlm.cli.terminal import megabytes, show
from kilnlm.errors import KilnError

if TYPE_CHECKING:
    from kilnlm.artifact import Artifact
    from kilnlm.tuning.tuner import Outcome


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("inspect", help="describe an artifact, or size a checkpoint before compiling it")
    parser.add_argument("model", metavar="MODEL", help="an artifact, or a hub id, checkpoint folder or GGUF file")
    parser.add_argument("--quant", metavar="FORMAT", help="for a checkpoint: as for `compile`")
    parser.add_argument("--context", metavar="N", type=int, help="for a checkpoint: as for `compile`")
    parser.add_argument("--kv-cache", metavar="FORMAT", help="for a checkpoint: as for `compile`")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--verify", action="store_true", help="check every file against its SHA-256")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.artifact import Artifact

    if not is_artifact(arguments.model):
        _estimate(arguments)
        return
    if _compile_options(arguments):
        raise KilnError(
            f"{arguments.model} is compiled already. --quant, --context and --kv-cache are for a checkpoint."
        )
    artifact = Artifact.open(arguments.model)
    if arguments.verify:
        artifact.verify()
    summary = _summarize(artifact) | {"verified": arguments.verify}
    show(json.dumps(summary, indent=2) if arguments.json else _table(summary))


def _compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in ("quant", "context", "kv_cache")}
    return {name: value for name, value in options.items() if value is not None}


def _estimate(arguments: argparse.Namespace) -> None:
    from kilnlm.artifact import MANIFEST_FILE
    from kilnlm_compile.estimate import estimate

    if arguments.verify:
        raise KilnError(f"--verify is for an artifact, and {arguments.model} has no {MANIFEST_FILE}.")
    summary = estimate(arguments.model, **_compile_options(arguments))
    rows = [
        *_model_rows(summary),
        ("checkpoint", f"{megabytes(size)} of weights" if (size := summary["checkpoint_bytes"]) else "no weights"),
        ("weights", f"{summary['quant']}, {megabytes(summary['weight_bytes'])}"),
        ("download", f"{megabytes(summary['bytes'])} once compiled, and its kernels"),
    ]
    for name, target in summary["targets"].items():
        need = target.get("error") or (
            f"{megabytes(target['memory_bytes'])} of memory, of which the cache is {megabytes(target['cache_bytes'])}"
        )
        rows.append((f"target {name}", need))
    show(json.dumps(summary, indent=2) if arguments.json else _columns(rows))


def _summarize(artifact: "Artifact") -> dict[str, Any]:
    from kilnlm.artifact import WEIGHTS_FOLDER

    manifest = artifact.manifest
    sizes = Counter[str]()
    for name, entry in manifest["files"].items():
        sizes[name.split("/")[0]] += entry["bytes"]
    return {key: value for key, value in manifest.items() if key not in ("files", "tensors")} | {
        "bytes": sizes.total(),
        "weight_bytes": sizes[WEIGHTS_FOLDER],
        "targets": {name: {"bytes": sizes[name], **_summarize_plan(artifact, name)} for name in manifest["targets"]},
    }


def _summarize_plan(artifact: "Artifact", target: str) -> dict[str, Any]:
    from kilnlm.tuning.records import records_of

    plan = artifact.plan(target)
    choices = plan.get("choices", {})
    return {
        "memory_bytes": sum(buffer["bytes"] for buffer in plan["buffers"].values()),
        "kernels": len(plan["kernels"]),
        "launches_per_token": sum(
            len(programs[0]["launches"]) for stage, programs in plan["stages"].items() if stage != "copy"
        ),
        "libraries": [f"{library['platform']} {library['isa']}" for library in plan.get("libraries", [])],
        "variants": {name: [variant["name"] for variant in choice["variants"]] for name, choice in choices.items()},
        "chosen": records_of(plan),
    }


def _outcome(outcome: "Outcome") -> str:
    notes = [f"{name} {time:,.1f} us" for name, time in outcome["microseconds"].items()]
    notes += [f"{name} is wrong here" for name in outcome["wrong"]]
    return outcome["variant"] + (f" ({', '.join(notes)})" if notes else "")


def _model_rows(summary: dict[str, Any]) -> list[tuple[str, Any]]:
    # Lists, such as a factor for each rotary pair, are too long for a row.
    spec = [
        (key, reprlib.repr(list(value)) if isinstance(value, list | tuple) else value)
        for key, value in summary["spec"].items()
    ]
    return [("name", summary["name"]), *spec, ("context", f"{summary['context_length']} tokens")]


def _table(summary: dict[str, Any]) -> str:
    rows = [
        *_model_rows(summary),
        ("stop tokens", ", ".join(map(str, summary["stop_token_ids"])) or "none"),
        *[("stop strings", json.dumps(stops, ensure_ascii=False)) for stops in [summary.get("stop_strings")] if stops],
        ("sampling", ", ".join(f"{name} {value}" for name, value in summary["sampling"].items())),
        (
            "weights",
            f"{summary['quant']}{', calibrated' * summary['calibrated']}, {megabytes(summary['weight_bytes'])}",
        ),
        ("on disk", megabytes(summary["bytes"])),
    ]
    for name, target in summary["targets"].items():
        work = f"{target['kernels']} kernels, {target['launches_per_token']} launches a token"
        rows.append((f"target {name}", f"{megabytes(target['memory_bytes'])} of memory, {work}"))
        rows += [("", library) for library in target["libraries"]]
        if target["variants"] and not target["chosen"]:
            rows.append(("", "variants are chosen at the first load on each GPU"))
        for record in target["chosen"]:
            rows.append(("  chosen on", record["device"]))
            rows += [("", f"{choice:<24}{_outcome(outcome)}") for choice, outcome in record["choices"].items()]
    if summary["verified"]:
        rows.append(("verified", "every file matches its SHA-256"))
    return _columns(rows)


def _columns(rows: list[tuple[str, Any]]) -> str:
    return "\n".join(f"{label.replace('_', ' '):<19}{value}" for label, value in rows)
