"""Typed access to a checkpoint's JSON settings, with errors that name the file and the key."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from kilnlm.errors import KilnError
from kilnlm.jsonfile import misfit, read_json

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """A null value counts as absent, as it does for most keys in transformers."""

    path: Path
    values: dict[str, Any]
    prefix: str = ""

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        return cls(path, {} if optional and not path.exists() else read_json(path))

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """With no default, the key is required."""
        value: T | None = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise self.error(key, "is missing")
        if problem := misfit(value, kind, self.prefix + key):
            raise KilnError(f"{self.path}: {problem}.")
        return value

    def count(self, key: str, default: int | None = None, *, high: int = 2**31) -> int:
        return int(self.number(key, self.get(key, int, default), low=1, high=high))

    def number(self, key: str, default: float | None = None, *, low: float = 0, high: float = 2**31) -> float:
        value = self.get(key, float, default)
        if not low <= value <= high:
            raise self.error(key, f"is {value}, outside {low} to {high}")
        return float(value)

    def one_or_more(self, key: str) -> list[Any]:
        """For a key that takes a list or a single value."""
        value = self.values.get(key)
        return value if isinstance(value, list) else [] if value is None else [value]

    def with_defaults(self, **defaults: object) -> Self:
        """For keys that are missing. A null stays null."""
        return replace(self, values=defaults | self.values)

    def section(self, key: str) -> "Config":
        return Config(self.path, self.get(key, dict, {}), f"{self.prefix}{key}.")

    def only(self, key: str, *supported: object) -> None:
        """Refuse a setting that changes the mathematics, unless it is absent or has a supported value."""
        value = self.values.get(key)
        if value is not None and value not in supported:
            choices = f" (supported: {', '.join(map(json.dumps, supported))})" if supported else ""
            raise self.error(key, f"is {json.dumps(value)}, which kilnlm does not support{choices}")

    def error(self, key: str, problem: str) -> KilnError:
        return KilnError(f"{self.path}: {self.prefix}{key} {problem}.")
