"""Takes in the JSON of a schema or a tool, within limits of size and nesting."""

import json
from typing import Any

from kilnlm.errors import KilnError

MAX_CHARACTERS = 100_000
MAX_NESTING = 64


def plain_copy(value: Any, where: str) -> Any:
    """It goes level by level, so that neither a deep value nor one that holds itself is followed far."""
    level, count = [value], 0
    for _ in range(MAX_NESTING + 1):
        nested = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list | tuple)
        ]
        count += sum(map(len, nested))
        level = [item for items in nested for item in items] if count <= MAX_CHARACTERS else []
    if nested:
        raise KilnError(f"{where} is nested more than {MAX_NESTING} deep.")
    too_long = KilnError(f"{where} is longer than {MAX_CHARACTERS} characters.")
    if count > MAX_CHARACTERS:
        raise too_long
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError) as error:
        raise KilnError(f"{where} is not JSON: {error}.") from error
    if len(text) > MAX_CHARACTERS:
        raise too_long
    return json.loads(text)
