"""Reads and writes JSON files, and checks their content against a type."""

import json
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from kilnlm.errors import KilnError

_fields_of = cache(get_type_hints)


def read_json(path: Path, shape: Any = dict) -> Any:
    """The file's content, which is known to fit `shape`."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise KilnError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid JSON: {error}.") from error
    if problem := misfit(value, shape):
        raise KilnError(f"{path} is damaged: {problem}.")
    return value


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def misfit(value: Any, shape: Any, where: str = "") -> str | None:
    """Describe the first place where a JSON value departs from a type built of TypedDicts, dicts and lists."""
    kind = dict if is_typeddict(shape) else get_origin(shape) or shape
    if shape is not Any and type(value) is not kind and (type(value), kind) != (int, float):
        return f"{where or 'its content'} should be {kind.__name__}, not {type(value).__name__}"
    if is_typeddict(shape):
        fields: dict[Any, Any] = _fields_of(shape)
    elif get_args(shape):
        fields = dict.fromkeys(value if kind is dict else range(len(value)), get_args(shape)[-1])
    else:
        return None
    for key, field in fields.items():
        inner = f"{where}.{key}" if where else str(key)
        if kind is dict and key not in value:
            if key in shape.__optional_keys__:
                continue
            return f"{inner} is missing"
        if problem := misfit(value[key], field, inner):
            return problem
    return None
