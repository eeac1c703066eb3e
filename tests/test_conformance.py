"""The cases that the TypeScript runtime passes too."""

import dataclasses
import json
import re

import pytest
from tokenizers import Tokenizer

from kilnlm import KilnError
from text_cases import CONFORMANCE, chunks_of, toy_generator, toy_tokenizer

CASES = [
    pytest.param(case, id=f"{path.stem}: {case['name']}")
    for path in sorted((CONFORMANCE / "cases").glob("*.json"))
    for case in json.loads(path.read_text("utf-8"))
]


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    reference = Tokenizer.from_str(toy_tokenizer(case["model"]))

    def ids(tokens):
        return [reference.token_to_id(token) if isinstance(token, str) else token for token in tokens]

    reply = ids(case.get("reply", []))
    generator = toy_generator(**case)

    def prompt():
        return generator.template.encode(case["messages"]) if "messages" in case else case["prompt"]

    if "error" in case:
        with pytest.raises(KilnError, match=re.escape(case["error"])):
            generator.reply(prompt(), case.get("options", {}))
    elif "tokens" in case:
        assert generator.encode_prompt(prompt()) == ids(case["tokens"])
    elif "sampling" in case:
        assert dataclasses.asdict(generator.reply(prompt(), case["options"]).request.sampling) == case["sampling"]
    else:
        chunks = chunks_of(generator.reply(prompt(), case.get("options", {})), reply)
        kept = reply[: len(chunks) - (case["finish_reason"] == "stop")]
        assert [chunk.text for chunk in chunks] == case["texts"]
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [case["finish_reason"]]
        assert [token for chunk in chunks for token in chunk.token_ids] == kept
        assert case.get("cut") or "".join(case["texts"]) == reference.decode(kept)
