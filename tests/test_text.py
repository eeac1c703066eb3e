"""Streamed text, and the limits on a prompt's text."""

import random

import pytest
import tokenizers

from kilnlm import KilnError
from kilnlm.reply import join_chunks
from kilnlm.text import StopStrings, TextStream
from kilnlm.tokenizer import Tokenizer
from kilnlm.vocabulary import Vocabulary
from text_cases import MODELS, chunks_of, published, random_replies, random_texts, toy_generator, toy_tokenizer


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


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], True
    return text, False


def test_text_ends_before_a_stop_string_however_it_is_cut():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab😀", k=rng.randint(1, longest)))

    for _ in range(2000):
        strings, pieces = [word(4) + word(2) for _ in range(3)], [word(3) for _ in range(5)]
        stops, text = StopStrings(strings), ""
        for index, piece in enumerate(pieces):
            text += "" if stops.found else stops.push(piece, index == 4)
            held = "".join(pieces[: index + 1])[len(text) :]
            assert stops.found or any(stop.startswith(held) for stop in strings)
        assert (text, stops.found) == before_first_stop("".join(pieces), strings)


@pytest.mark.parametrize("model", MODELS)
def test_a_reply_is_the_decoded_text_up_to_a_stop_string(model):
    reference, generator = tokenizers.Tokenizer.from_str(toy_tokenizer(model)), toy_generator(model)
    rng = random.Random(0)
    for ids in filter(lambda ids: len(ids) < 64, random_replies(500, reference)):
        whole = reference.decode(ids)
        stop = [
            whole[at : at + rng.randint(1, 4)] + rng.choice(["", "~"]) for at in rng.choices(range(len(whole) + 1), k=2)
        ]
        options = {"stop": list(filter(None, stop)), "max_tokens": len(ids), "ignore_eos": True}
        reply = join_chunks(chunks_of(generator.reply(MODELS[model]["manifest"]["stop_token_ids"], options), ids))
        assert (reply.text, reply.finish_reason == "stop") == before_first_stop(whole, options["stop"])


def test_stop_strings_cost_the_same_however_long_and_many():
    class Counted(str):
        """A character that counts how often it is looked up."""

        lookups = 0

        def __hash__(self):
            Counted.lookups += 1
            return str.__hash__(self)

    class Piece(str):
        def __iter__(self):
            return map(Counted, str(self))

    stops, text = StopStrings(["a" * length + "b" for length in range(960, 1024)]), ("a" * 2000 + "c") * 5
    assert "".join(stops.push(Piece(character), False) for character in text) == text
    assert len(text) <= Counted.lookups < 4 * len(text)


@pytest.mark.parametrize("name", [*MODELS, "llama-2"])
def test_the_bytes_of_tokens_join_to_the_text(name):
    folder = None if name in MODELS else published(f"tokenizers/{name}")
    source = (folder / "tokenizer.json").read_text("utf-8") if folder else toy_tokenizer(name)
    tokenizer = Tokenizer(source, [], 4096)
    vocabulary = Vocabulary(tokenizer)
    for text in random_texts(300):
        ids = tokenizer.encode(text)
        assert b"".join(map(vocabulary.bytes_of, ids)).decode(errors="replace").removeprefix(" ") == tokenizer.decode(
            ids
        )


def test_an_enormous_prompt_is_refused_by_its_length():
    with pytest.raises(KilnError, match="far longer than the model's context of 64"):
        Tokenizer(toy_tokenizer("byte_level"), [], 64).encode("Hi " * 5_000_000)


def test_a_long_prompt_of_few_tokens_is_encoded_whole():
    assert len(Tokenizer(toy_tokenizer("byte_level"), [], 10_000).encode("<|im_start|>" * 9000)) == 9000


def test_a_damaged_tokenizer_is_named():
    with pytest.raises(KilnError, match="tokenizer is damaged"):
        Tokenizer("{", [], 64)
