"""Streamed text, and the limits on a prompt's text."""

import random

import pytest
import tokenizers

from kilnlm import KilnError
from kilnlm.text import StopStrings, TextStream
from kilnlm.tokenizer import Tokenizer
from text_cases import MODELS, random_replies, toy_tokenizer


@pytest.mark.parametrize("model", MODELS)
def test_pieces_join_to_the_one_shot_decode(model):
    reference = tokenizers.Tokenizer.from_str(toy_tokenizer(model))
    tokenizer = Tokenizer(toy_tokenizer(model), [], 64)
    for reply in random_replies(2000, reference):
        stream = TextStream(tokenizer)
        assert "".join(map(stream.push, reply)) + stream.finish() == reference.decode(reply), reply


@pytest.mark.parametrize(
    ("model", "token"),
    [("byte_level", "Hi"), ("byte_level", "ð"), ("byte_level", "<|im_end|>"), ("sentencepiece", "<0xFF>")],
)
def test_decoding_work_is_linear(model, token, monkeypatch):
    tokenizer = Tokenizer(toy_tokenizer(model), [], 64)
    token_id = tokenizers.Tokenizer.from_str(toy_tokenizer(model)).token_to_id(token)
    decode, decoded = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.extend(ids) or decode(ids))
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, [token_id] * 1000)) + stream.finish() == decode([token_id] * 1000)
    assert len(decoded) < 10 * 1000


def test_text_ends_before_a_stop_string_however_it_is_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab#", k=rng.randint(1, longest)))

    for _ in range(2000):
        stop, pieces = word(4), [word(3) for _ in range(5)]
        stops, text = StopStrings([stop]), ""
        for index, piece in enumerate(pieces):
            text += "" if stops.found else stops.push(piece, index == 4)
        before, found, _ = "".join(pieces).partition(stop)
        assert (text, stops.found) == (before, bool(found))


def test_an_enormous_prompt_is_refused_by_its_length():
    with pytest.raises(KilnError, match="far longer than the model's context of 64"):
        Tokenizer(toy_tokenizer("byte_level"), [], 64).encode("Hi " * 5_000_000)


def test_a_long_prompt_of_few_tokens_is_encoded_whole():
    assert len(Tokenizer(toy_tokenizer("byte_level"), [], 10_000).encode("<|im_start|>" * 9000)) == 9000


def test_a_damaged_tokenizer_is_named():
    with pytest.raises(KilnError, match="tokenizer is damaged"):
        Tokenizer("{", [], 64)
