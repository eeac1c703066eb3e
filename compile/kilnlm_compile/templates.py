"""Learns what a chat template does, by running it."""

from collections.abc import Mapping

from kilnlm.errors import KilnError
from kilnlm.template import compile_template

SAMPLE_REPLY = "Cone six"
_SAMPLE = [
    {"role": "user", "content": "How hot?"},
    {"role": "assistant", "content": SAMPLE_REPLY},
    {"role": "user", "content": "How long?"},
]


def sample_prompt(source: str, special_tokens: Mapping[str, str]) -> str:
    """A short conversation as this template writes it. Empty if it will not: chatting is what reports that."""
    try:
        return compile_template(source, special_tokens)(_SAMPLE)
    except KilnError:
        return ""
