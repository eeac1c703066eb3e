"""The cases that the TypeScript runtime passes too."""

import dataclasses
import json
import re

import pytest
from tokenizers import Tokenizer

from kilnlm import KilnError
from kilnlm.generation import Generator
from kilnlm.reply import join_chunks
from text_cases import CONFORMANCE, chunks_of, spell, toy_files

CASES = [
    pytest.param(case, id=f"{path.stem}: {case['name']}")
    for path in sorted((CONFORMANCE / "cases").glob("*.json"))
    for case in json.loads(path.read_text("utf-8"))
]


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    manifest, tokenizer, template = toy_files(**case)
    reference, generator = Tokenizer.from_str(tokenizer), Generator(manifest, tokenizer, template)

    def ids(tokens):
        if isinstance(tokens, str):
            return spell(tokenizer, tokens) + manifest["stop_token_ids"][:1]
        return [reference.token_to_id(token) if isinstance(token, str) else token for token in tokens]

    def start():
        options = case.get("options", {})
        return (
            generator.chat_reply(case["messages"], options)
            if "messages" in case
            else generator.reply(case["prompt"], options)
        )

    def allows(text):
        constraint = start().request.constraint
        for token in ids(text):
            if not constraint.mask()[token // 32] >> token % 32 & 1:
                return False
            if token in manifest["stop_token_ids"]:
                break
            constraint.accept(token)
        return True

    if "error" in case:
        with pytest.raises(KilnError, match=re.escape(case["error"])):
            start()
    elif "tokens" in case:
        assert start().request.prompt == ids(case["tokens"])
    elif "prompt_text" in case:
        assert reference.decode(start().request.prompt, skip_special_tokens=False) == case["prompt_text"]
    elif "sampling" in case:
        sampling = json.loads(json.dumps(dataclasses.asdict(start().request.sampling)))
        assert {name: sampling[name] for name in case["sampling"]} == case["sampling"]
    elif "allows" in case:
        assert list(filter(allows, case["allows"] + case["forbids"])) == case["allows"]
    else:
        check_reply(case, chunks_of(start(), ids(case["reply"])), ids(case["reply"]), reference)


def check_reply(case, chunks, drawn, reference):
    whole = join_chunks(chunks)
    if "logprobs" in case:
        entries = [
            {"id": at, "token": token, "bytes": data}
            for at, (token, data) in zip(whole.token_ids, case["logprobs"], strict=True)
        ]
        assert whole.logprobs == [
            one | {"logprob": -0.5, "top_logprobs": [one | {"logprob": -9999}]} for one in entries
        ]
        return
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [case["finish_reason"]]
    if "calls" in case:
        assert whole.text == case["text"]
        assert [list(call["function"].values()) for call in whole.tool_calls] == case["calls"]
        assert [(call["index"], call["type"]) for call in whole.tool_calls] == list(
            enumerate(["function"] * len(case["calls"]))
        )
        assert all(re.fullmatch("[A-Za-z0-9]{9}", call["id"]) for call in whole.tool_calls)
    else:
        assert [chunk.text for chunk in chunks] == case["texts"]
        assert whole.token_ids == drawn[: len(chunks) - (case["finish_reason"] == "stop")]
        assert case.get("cut") or whole.text == reference.decode(whole.token_ids)
