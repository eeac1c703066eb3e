"""Checks a JSON Schema, and rewrites it so that whatever llguidance makes of it is valid under the original."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn
from urllib.parse import unquote

from kilnlm.errors import KilnError
from kilnlm.structured.values import plain_copy

Schema = dict[str, Any]

# Well past these, llguidance runs out of stack, which ends the process, or takes minutes.
MAX_PARTS = 1000
MAX_REFERENCE_DEPTH = 250
MAX_ENUM = 2000
MAX_PATTERN = 1000
MAX_JOINT_PATTERNS = 8
MAX_LEAST = 10_000

# llguidance cannot count much further.
_LONGEST_STRING = 10**9
_EXACT_INTEGERS = 2**53
_BRANCHES = ("anyOf", "oneOf", "allOf")
_UNSUPPORTED = re.compile(
    r"not|if|then|else|(min|max)?[cC]ontains|uniqueItems|propertyNames|dependent(Required|Schemas)|dependencies"
    r"|unevaluated(Items|Properties)|\$(dynamic|recursive)Ref"
)
# Values at which a keyword restricts nothing. zod gives every record the first.
_NEUTRAL = [("propertyNames", {"type": "string"}), ("uniqueItems", False)]
_NEUTRAL += [("format", name) for name in ("password", "binary", "path")]
_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_SHAPES: dict[str, Any] = dict.fromkeys([*_BRANCHES, "prefixItems", "required", "enum"], list)
_SHAPES |= {"properties": dict, "patternProperties": dict, "$ref": str, "pattern": str, "format": str}
_LONGEST = {"enum": MAX_ENUM, "pattern": MAX_PATTERN}
# llguidance lets any year have 29 February, and any minute a 60th second.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(02-([01].|2[0-8])|(0[^2]|1.)-..)|({_LEAP_YEAR})-02-29)"
_TIME = "..:..:[0-5].*"
_FORMAT_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}


def refuse(where: str, reason: str) -> NoReturn:
    raise KilnError(f"{where} cannot be enforced: {reason}.")


def enforceable(schema: Schema, where: str) -> Schema:
    root: Schema = plain_copy(schema, where)
    targets: dict[str, Any] = {}
    nodes, seen, parts = [root], {id(root)}, 0
    for node in nodes:
        _check_keywords(node, where)
        children = list(_children(node))
        parts += len(children) + len(set(node.get("required", [])) - node.get("properties", {}).keys())
        if parts > MAX_PARTS:
            refuse(where, f"it has more than {MAX_PARTS} parts")
        if "$ref" in node:
            children.append(targets.setdefault(node["$ref"], _resolve(root, node["$ref"], where)))
        for child in children:
            if not isinstance(child, dict | bool):
                refuse(where, "a schema must be an object, true or false")
            if isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)
    if sum(map(_reference_depth, targets.values())) > MAX_REFERENCE_DEPTH:
        refuse(where, f"'$ref' may lead more than {MAX_REFERENCE_DEPTH} deep")
    patterns = sum(("pattern" in node) + len(node.get("patternProperties", {})) for node in nodes)
    if patterns > MAX_JOINT_PATTERNS and any(map(_joins_patterns, nodes)):
        refuse(where, f"'pattern' occurs more than {MAX_JOINT_PATTERNS} times beside 'allOf' or the like")
    if targets and any("$id" in node for node in nodes[1:]):
        refuse(where, "'$id' below the root changes what '$ref' means")
    closable = not any(map(_combines_objects, nodes))
    for node in nodes:
        if closable and _lists_its_properties(node):
            node.setdefault("type", "object")
            node.setdefault("additionalProperties", False)
        # A format of somebody's own, such as zod's `starts_with`, means the pattern beside it.
        if "pattern" in node and node.get("format") not in _FORMATS:
            node.pop("format", None)
        if node.get("format") in _FORMAT_PATTERNS:
            node["allOf"] = [*node.get("allOf", []), {"pattern": _FORMAT_PATTERNS[node["format"]]}]
    _check_finite(targets, where)
    return root


def _check_keywords(node: Schema, where: str) -> None:
    for name, neutral in _NEUTRAL:
        if name in node and node[name] == neutral:
            del node[name]
    if isinstance(node.get("maxLength"), int):
        node["maxLength"] = min(node["maxLength"], _LONGEST_STRING)
    for name, value in node.items():
        if _UNSUPPORTED.fullmatch(name):
            refuse(where, f"'{name}' is not supported")
        if name in _SHAPES and type(value) is not _SHAPES[name]:
            refuse(where, f"'{name}' has the wrong type")
        if name in ("minItems", "minLength") and isinstance(value, int) and value > MAX_LEAST:
            refuse(where, f"'{name}' is over {MAX_LEAST}")
        if name in _LONGEST and len(value) > _LONGEST[name]:
            refuse(where, f"'{name}' is longer than {_LONGEST[name]}")
        if name == "patternProperties" and any(len(pattern) > MAX_PATTERN for pattern in value):
            refuse(where, f"'{name}' has a pattern longer than {MAX_PATTERN}")
        # Each of the rest is something that llguidance accepts and gets wrong.
        if name in ("const", "enum") and _has_long_integer(value):
            refuse(where, f"'{name}' holds an integer beyond 2^53")
        if name == "minProperties" and value not in (0, 1):
            refuse(where, "'minProperties' is over 1, and a key might repeat")
        if name == "pattern" and re.search(r"\[:\^?[a-z]+:\]", value):
            refuse(where, "'pattern' has a POSIX class")
    if not all(isinstance(name, str) for name in node.get("required", [])):
        refuse(where, "'required' has the wrong type")


def _children(node: Schema) -> Iterator[Any]:
    for name in ("properties", "patternProperties"):
        yield from node.get(name, {}).values()
    for name in (*_BRANCHES, "prefixItems"):
        yield from node.get(name, [])
    for name in ("items", "additionalItems", "additionalProperties"):
        if name in node:
            # Before 2020, `items` could be a list.
            yield from node[name] if name == "items" and isinstance(node[name], list) else [node[name]]


def _resolve(root: Schema, reference: str, where: str) -> Any:
    start, *steps = reference.split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        members = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else target
        target = members.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    if target is None:
        refuse(where, f"'$ref' to {reference[:100]} names no place in this schema")
    return target


def _check_finite(targets: dict[str, Any], where: str) -> None:
    """A schema that must always hold itself would have the model write until the context is full."""
    finite: set[str] = set()

    def ends(node: Any) -> bool:
        if not isinstance(node, dict):
            return True
        needed = list(node.get("allOf", []))
        if node.get("type") == "object":
            needed += [node.get("properties", {}).get(name) for name in node.get("required", [])]
        if node.get("type") == "array" and node.get("minItems"):
            needed += node.get("prefixItems", [node.get("items")])[:1]
        choices = [node[name] for name in ("anyOf", "oneOf") if node.get(name)]
        known = "$ref" not in node or node["$ref"] in finite
        return known and all(map(ends, needed)) and all(any(map(ends, choice)) for choice in choices)

    while found := {name for name, target in targets.items() if name not in finite and ends(target)}:
        finite |= found
    if len(finite) < len(targets):
        refuse(where, f"'$ref' to {min(targets.keys() - finite)[:100]} recurs without end")


def _reference_depth(node: Any) -> int:
    """How many levels down a schema's deepest `$ref` lies, or 0. No chain of references is deeper than their sum."""
    if not isinstance(node, dict):
        return 0
    below = max(map(_reference_depth, _children(node)), default=0)
    return below + 1 if below or "$ref" in node else 0


def _joins_patterns(node: Schema) -> bool:
    joined = len(node.get("allOf", [])) > 1 or len(node.keys() & {"pattern", "$ref", *_BRANCHES}) > 1
    return joined or "patternProperties" in node


def _combines_objects(node: Schema) -> bool:
    """Whether several schemas judge one object, so that shutting properties out of one would change the verdict."""
    parts = node.keys() & {"$ref", "anyOf", "oneOf", "allOf", "const", "enum"}
    own = node.keys() & {"properties", "required", "patternProperties", "additionalProperties", "minProperties"}
    return len(parts) + bool(own) > 1 or len(node.get("allOf", [])) > 1 or "oneOf" in node


def _lists_its_properties(node: Schema) -> bool:
    """Small models run on if they may invent properties, so they may only where the schema asks for it."""
    listed = node.get("properties", {}).keys()
    return bool(listed) and listed >= set(node.get("required", [])) and "patternProperties" not in node


def _has_long_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= _EXACT_INTEGERS
