"""Remembers what was chosen for a plan, on each adapter and driver."""

import contextlib
from pathlib import Path
from typing import TypedDict

from kilnlm.devices.base import Gpu
from kilnlm.errors import KilnError
from kilnlm.jsonfile import json_bytes, read_json
from kilnlm.plan import Plan
from kilnlm.tuning.tuner import Outcome, usable
from kilnlm.user_cache import cache_folder, digest, keep


class Record(TypedDict):
    device: str
    choices: dict[str, Outcome]


def remember(gpu: Gpu, plan: Plan, outcomes: dict[str, Outcome]) -> None:
    keep(_path(gpu, plan), json_bytes(Record(device=gpu.identity, choices=outcomes)))


def recall(gpu: Gpu, plan: Plan) -> dict[str, Outcome]:
    """The remembered outcomes that make sense for this plan and device."""

    def sound(name: str, outcome: Outcome) -> bool:
        allowed = {variant["name"] for variant in usable(plan["choices"][name], gpu)}.difference(outcome["wrong"])
        return outcome["variant"] in allowed

    record = _read(_path(gpu, plan))
    outcomes = record["choices"].items() if record else ()
    return {name: outcome for name, outcome in outcomes if name in plan["choices"] and sound(name, outcome)}


def records_of(plan: Plan) -> list[Record]:
    """One for each device that has loaded the plan. No device is opened."""
    with contextlib.suppress(OSError):
        return list(filter(None, map(_read, sorted(_folder(plan).glob("*.json")))))
    return []


def _read(path: Path) -> Record | None:
    with contextlib.suppress(KilnError):
        record: Record = read_json(path, Record)
        return record
    return None


def _path(gpu: Gpu, plan: Plan) -> Path:
    return _folder(plan) / f"{digest(gpu.identity, sorted(gpu.features))}.json"


def _folder(plan: Plan) -> Path:
    # Models of one shape have the same kernels, and so share their choices.
    return cache_folder() / "choices" / digest(plan["kernels"], plan.get("choices"))
