"""The parameters that both endpoints take off a request. The rest are options, which the model checks."""

import reprlib

from kilnlm.server.errors import Json, encode, invalid

MAX_CHOICES = 128
# Labels and hints, which change no reply.
IGNORED = {
    "model",
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
# Features that the server lacks, with the value that does not ask for them.
NEUTRAL = {"store": False, "modalities": ["text"], "verbosity": "medium", "suffix": "", "best_of": 1}


class Parameters:
    def __init__(self, body: Json) -> None:
        self.options = {name: value for name, value in body.items() if value is not None and name not in IGNORED}
        self.n = self.take_count("n", 1, MAX_CHOICES) or 1
        self.streaming = self.take_flag("stream")
        self.include_usage = _include_usage(self.options.pop("stream_options", {}))
        for name, neutral in (NEUTRAL | {"best_of": self.n}).items():
            if self.options.pop(name, neutral) not in (neutral, NEUTRAL[name]):
                raise invalid(name, f"is not supported, other than as {encode(neutral)}")

    def take_flag(self, name: str) -> bool:
        return _flag(name, self.options.pop(name, None))

    def take_count(self, name: str, lowest: int, highest: int) -> int | None:
        value: int | None = self.options.pop(name, None)
        if value is not None and (type(value) is not int or not lowest <= value <= highest):
            raise invalid(name, f"must be an integer from {lowest} to {highest}, not {reprlib.repr(value)}")
        return value


def _include_usage(options: object) -> bool:
    if not isinstance(options, dict):
        raise invalid("stream_options", "must be an object")
    # Obfuscation only pads the events.
    for name in options.keys() - {"include_usage", "include_obfuscation"}:
        if options[name]:
            raise invalid(f"stream_options.{name}", "is not supported")
    return _flag("stream_options.include_usage", options.get("include_usage"))


def _flag(name: str, value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise invalid(name, f"must be true or false, not {reprlib.repr(value)}")
    return bool(value)
