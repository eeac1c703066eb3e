"""Requests that share a real model get the logits that they would get alone."""

import asyncio
import functools
import gc
import itertools
import threading

import numpy as np
import pytest

import kilnlm
from checkpoints import make_checkpoint
from event_loops import in_own_loop
from kilnlm.plan import LOGITS, OUTPUT_COUNT, OUTPUT_TOKEN, TOKEN_POSITION
from kilnlm.state import HostState
from kilnlm_compile.pipeline import compile_model

pytestmark = pytest.mark.usefixtures("one_instruction_set")

CONTEXT = 256
OPTIONS = {"temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One layer slides and one does not, so both kinds of page are at work."""
    folder = tmp_path_factory.mktemp("batching") / "checkpoint"
    shape = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    return make_checkpoint(folder, model_type="qwen2", max_position_embeddings=CONTEXT, **shape)


@pytest.fixture(scope="module")
def artifact(checkpoint):
    return functools.cache(
        lambda target: compile_model(checkpoint, checkpoint.with_name(target), quant="f16", targets=[target]).folder
    )


@pytest.fixture
def model(artifact):
    with kilnlm.load(artifact("cpu"), threads=1, cache_mb=100, speculate=False) as model:
        yield model


def watch_steps(model, monkeypatch):
    """Gives a list that gets each step's rows of tokens, and the position and logits of each of its outputs."""
    plan, steps, submit = model.artifact.plan(model.device.name), [], model.device.submit

    def watched(words, calls):
        submit(words, calls)
        if calls[0].stage == "layers":
            state = HostState(plan["state"])
            state.words[: len(words)] = words
            positions = [
                state.tokens[state.outputs[n, OUTPUT_TOKEN], TOKEN_POSITION] for n in range(words[OUTPUT_COUNT])
            ]
            data = model.device.read(LOGITS, 4 * max(len(positions), 1) * plan["logits_stride"])()
            rows = np.frombuffer(data, np.float32).reshape(-1, plan["logits_stride"])[:, : model.engine.vocab_size]
            steps.append((calls[0].rows, list(zip(positions, rows, strict=False))))

    monkeypatch.setattr(model.device, "submit", watched)
    return steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_batching_sharing_and_preemption_change_no_logit(artifact, device, monkeypatch):
    rng = np.random.default_rng(0)
    stem = rng.integers(256, size=70).tolist()
    prompts = [stem[:shared] + rng.integers(256, size=3).tolist() for shared in (70, 45, 0, 64, 20, 70)]
    with kilnlm.load(artifact(device), device=device, portable=True, threads=1, speculate=False) as model:
        with monkeypatch.context() as patch:
            steps = watch_steps(model, patch)
            streams = [model.generate(each, max_tokens=70, seed=seed, **OPTIONS) for seed, each in enumerate(prompts)]
            replies = model.batch(streams)
        load = model.engine.load()
        assert load.preemptions > 0 and load.pages_in_use == 0
        assert {stream.cached_tokens for stream in streams} >= {0, 45, 64}
        assert max(len(outputs) for _, outputs in steps) >= 3

        seen = [output for _, outputs in steps for output in outputs]
        for prompt, reply in zip(prompts, replies, strict=True):
            alone = model.logits(prompt + reply.token_ids)
            for position in range(len(prompt) - 1, len(alone) - 1):
                error = min(np.abs(row - alone[position]).max() for at, row in seen if at == position)
                assert error <= (0 if device == "cpu" else 0.002 * np.abs(alone).max())


def test_a_batch_gives_what_each_stream_gives_alone(model):
    def streams():
        return (model.generate([seed, 6, 7], max_tokens=1 + seed % 9, seed=seed, **OPTIONS) for seed in range(100))

    alone = [[token for chunk in stream for token in chunk.token_ids] for stream in streams()]
    assert [reply.token_ids for reply in model.batch(streams())] == alone


def test_a_batch_refuses_what_is_not_a_new_stream(model):
    stream = model.generate([5], max_tokens=3)
    for streams in ["Hello"], [stream, stream]:
        with pytest.raises(kilnlm.KilnError, match="new and each once"):
            model.batch(streams)
    assert model.engine.load().running == model.engine.load().waiting == 0


def test_a_long_prompt_is_cut_up_while_another_request_decodes(model, monkeypatch):
    first = model.generate([5], **OPTIONS)
    next(first)
    steps = watch_steps(model, monkeypatch)
    next(model.generate(range(250), **OPTIONS))
    assert len(steps) >= 4 and all(outputs for _, outputs in steps)


def test_threads_share_steps(model, monkeypatch):
    steps, together = watch_steps(model, monkeypatch), threading.Barrier(4)

    def read(seed):
        for _ in model.generate([seed], max_tokens=20, **OPTIONS):
            together.wait()

    threads = [threading.Thread(target=read, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(steps) < 30


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_a_stream_frees_it_at_once(model, leave):
    stream = model.generate(range(100), **OPTIONS)
    next(stream)
    assert model.engine.load().pages_in_use > 0
    if leave == "close":
        stream.close()
        assert list(stream) == []
    else:
        gc.disable()
        del stream
        gc.enable()
    assert (model.engine.load().running, model.engine.load().pages_in_use) == (0, 0)


def test_a_stream_that_nobody_reads_stops_taking_steps(model):
    whole = list(model.generate([5], seed=1, **OPTIONS))
    idle = model.generate([5], seed=1, **OPTIONS)
    first, before = next(idle), model.engine.load().generated_tokens
    list(model.generate([6], max_tokens=200, **OPTIONS))
    assert model.engine.load().generated_tokens - before < 200 + 70
    assert model.engine.load().pages_in_use == 0
    assert [first, *idle] == whole


def test_tasks_read_together_and_a_cancelled_one_disturbs_none(model):
    def stream(seed):
        return model.generate([seed, 9], max_tokens=150, seed=seed, **OPTIONS)

    async def read(seed):
        return [chunk async for chunk in stream(seed)]

    async def main():
        tasks = [asyncio.create_task(read(seed)) for seed in range(4)]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        return await asyncio.gather(*tasks), await model.score_async([1, 2, 3])

    assert in_own_loop(main()) == ([list(stream(seed)) for seed in range(3)], model.score([1, 2, 3]))
    assert model.engine.load().pages_in_use == 0


def test_closing_the_model_ends_a_waiting_task(model):
    async def main():
        stream = model.generate([5], **OPTIONS)
        await anext(stream)
        model.close()
        with pytest.raises(kilnlm.KilnError, match="closed"):
            async for _ in stream:
                pass

    in_own_loop(main())


def test_scores_are_the_log_softmax_of_the_logits(model):
    import torch

    ids = list(itertools.islice(itertools.cycle(range(7, 90, 3)), 100))
    expected = torch.tensor(model.logits(ids)).log_softmax(-1)
    scores = model.score(ids, top=np.int64(3))
    np.testing.assert_allclose([score["logprob"] for score in scores], expected[range(99), ids[1:]], atol=1e-4)
    assert [[each["id"] for each in score["top_logprobs"]] for score in scores] == expected[:-1].topk(
        3
    ).indices.tolist()


def test_the_last_layer_leaves_out_rows_that_nobody_reads(model, monkeypatch):
    ids = np.random.default_rng(0).integers(256, size=200).tolist()
    submit, buffers = model.device.submit, model.artifact.plan("cpu")["buffers"]
    temporaries = [name for name, each in buffers.items() if not each["tensors"] and "page_bytes" not in each]

    def results(skipping):
        unread, contents = [], []

        def watched(words, calls):
            submit(words, calls if skipping else [call._replace(unread=0) for call in calls])
            if calls[0].stage == "layers":
                unread.append(calls[0].unread)
                contents.append([model.device.read(name, 2**30)() for name in temporaries if name != "state"])

        monkeypatch.setattr(model.device, "submit", watched)
        model.reset()
        logits = model.engine.logits(ids[:100], 70).tobytes()
        streams = (model.generate(ids[start:], max_tokens=2, seed=1, logprobs=True, **OPTIONS) for start in (1, 160))
        return logits, model.batch(streams), model.score(ids[:40]), unread, contents

    results(False)
    (*whole, _, full), (*skipped, unread, partial) = results(False), results(True)
    assert skipped == whole
    assert unread[0] == 70 and unread[-1] == 0
    assert partial[0] != full[0]
