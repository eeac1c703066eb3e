"""`kilnlm inspect`: describes an artifact."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.cli.arguments import Subparsers
from kilnlm.cli.terminal import megabytes, show

if TYPE_CHECKING:
    from kilnlm.artifact import Artifact
    from kilnlm.tuning.tuner import Outcome


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("inspect", help="describe an artifact")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the artifact")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--verify", action="store_true", help="check every file against its SHA-256")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.artifact import Artifact

    artifact = Artifact.open(arguments.folder)
    if arguments.verify:
        artifact.verify()
    summary = _summarize(artifact) | {"verified": arguments.verify}
    show(json.dumps(summary, indent=2) if arguments.json else _table(summary))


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
        "launches_per_token": sum(len(programs[0]["launches"]) for programs in plan["stages"].values()),
        "libraries": [f"{library['platform']} {library['isa']}" for library in plan.get("libraries", [])],
        "variants": {name: [variant["name"] for variant in choice["variants"]] for name, choice in choices.items()},
        "chosen": records_of(plan),
    }


def _outcome(outcome: "Outcome") -> str:
    notes = [f"{name} {time:,.1f} us" for name, time in outcome["microseconds"].items()]
    notes += [f"{name} is wrong here" for name in outcome["wrong"]]
    return outcome["variant"] + (f" ({', '.join(notes)})" if notes else "")


def _table(summary: dict[str, Any]) -> str:
    rows = [
        ("name", summary["name"]),
        *summary["spec"].items(),
        ("context", f"{summary['context_length']} tokens"),
        ("stop tokens", ", ".join(map(str, summary["stop_token_ids"])) or "none"),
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
            rows += [("", f"{choice:<22}{_outcome(outcome)}") for choice, outcome in record["choices"].items()]
    if summary["verified"]:
        rows.append(("verified", "every file matches its SHA-256"))
    return "\n".join(f"{label.replace('_', ' '):<19}{value}" for label, value in rows)
