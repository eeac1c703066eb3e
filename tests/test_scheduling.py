"""The engine under random traffic, on a device whose every draw depends on all that it reads from the cache."""

import contextlib
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kilnlm import KilnError, plan
from kilnlm.engine import Engine
from kilnlm.jobs import Generation
from kilnlm.kv_cache import KvCache
from kilnlm.sampling import Request, Sampling
from kilnlm.state import HostState
from kilnlm_compile.kernels.state import state_layout

PAGE, CONTEXT, BATCH, VOCABULARY = 4, 64, 24, 3


def key(earlier, token, long):
    """Like a real one, it depends on the tokens before it."""
    return hash((earlier, token, long))


def alone(limits, windows, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        keys = [0]
        for token in tokens:
            keys.append(key(keys[-1], token, len(tokens) > limits.get("rope_switch", CONTEXT)))
        tokens.append(hash(tuple(tuple(keys[1:][-window:]) for window in windows.values())) % VOCABULARY)
    return tokens[len(prompt) :]


class HashDevice:
    def __init__(self, limits, windows, asynchronous):
        self.asynchronous, self._windows, self._state = asynchronous, windows, HostState(limits)
        self._cache, self._sampled, self.rows, self.fault = {}, np.zeros(1024, np.int32), 0, None

    def _slot(self, half, table, position):
        entry = self._state.words[table + position // PAGE]
        return half, int(entry >> plan.PAGE_BITS * half & 0xFFFF), position % PAGE

    def submit(self, words, calls):
        if fault := self.fault:
            self.fault = None
            raise fault
        state, slot, cache = self._state, self._slot, self._cache
        state.words[: len(words)] = words
        if calls[0].stage == "copy":
            for half, position in ((half, position) for half in self._windows for position in range(PAGE)):
                cache[slot(half, plan.COPY_TO, position)] = cache.get(slot(half, plan.COPY_FROM, position))
            return
        tokens = state.tokens.tolist()[: calls[0].rows]
        self.rows += len(tokens)
        for token, position, table, long in tokens:
            token = int(self._sampled[-1 - token]) if token < 0 else token
            for half in self._windows:
                earlier = cache[slot(half, table, position - 1)] if position else 0
                cache[slot(half, table, position)] = key(earlier, token, bool(long))
        for output in range(words[plan.OUTPUT_COUNT]):
            _, position, table, _ = tokens[state.outputs[output, plan.OUTPUT_TOKEN]]
            seen = (
                tuple(cache[slot(half, table, at)] for at in range(position + 1)[-window:])
                for half, window in self._windows.items()
            )
            self._sampled[output] = hash(tuple(seen)) % VOCABULARY

    def read(self, buffer, size):
        data = self._sampled.tobytes()[:size]
        return lambda: data


class RandomGuesses:
    """With three tokens to choose from, a third of them are right."""

    def __init__(self):
        self._rng = random.Random(0)
        self.observe = self.reset = lambda *_: None

    def propose(self, job, room):
        return self._rng.choices(range(VOCABULARY), k=self._rng.randint(0, room))


def make_engine(windows, asynchronous=False, contexts=1, speculator=None, **limits):
    """`windows` are by the half of a page table's entry that the layers use."""
    limits = (
        state_layout(BATCH, 32 * CONTEXT) | {"page_size": PAGE, "pages": CONTEXT // PAGE, "max_outputs": 5} | limits
    )
    if 1 in windows:
        limits |= {"window": windows[1], "window_pages": -(-(windows[1] + BATCH) // PAGE) + 1}
    sizes = {half: contexts * limits["window_pages" if half else "pages"] for half in windows}
    programs = [{"max_rows": BATCH, "max_context": CONTEXT}]
    described = {
        "state": limits,
        "buffers": {half: {"bytes": size, "page_bytes": 1, "sliding": bool(half)} for half, size in sizes.items()},
        "stages": dict.fromkeys(("layers", "head", "sample", "copy"), programs),
    }
    return Engine(described, HashDevice(limits, windows, asynchronous), VOCABULARY, speculator), limits


def draws(engine, prompt, count):
    return (draw.token for draw in engine.generate(Request(prompt, Sampling(), count)))


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(("contexts", "readers"), [(1, 8), (3, 8), (1, 1)])
@pytest.mark.parametrize(
    ("windows", "limits"),
    [({0: CONTEXT}, {}), ({0: CONTEXT, 1: 6}, {}), ({1: 9}, {}), ({0: CONTEXT}, {"rope_switch": 21})],
)
def test_random_traffic_gets_what_it_would_get_alone(windows, limits, contexts, readers, asynchronous):
    engine, limits = make_engine(windows, asynchronous, contexts, RandomGuesses(), **limits)
    rng, history = random.Random(0), [[0]]

    def start():
        stem = rng.choice(history[-9:])
        prompt = (stem[: rng.randint(0, len(stem) + 9)] + rng.choices(range(3), k=rng.choice([1, 2, 30])))[
            : CONTEXT - 1
        ]
        count = rng.randint(1, min(CONTEXT - len(prompt), 25))
        history.append(prompt + (expected := alone(limits, windows, prompt, count)))
        return draws(engine, prompt, count), [*expected, None]

    streams = [start() for _ in range(readers)]
    for _ in range(1500):
        index, event = rng.randrange(len(streams)), rng.randrange(200)
        stream, expected = streams[index]
        if event == 0:
            engine.reset()
        engine.device.fault = KeyboardInterrupt if event < 4 else None
        try:
            assert next(stream, None) == expected.pop(0)
        except KeyboardInterrupt:
            expected.clear()
        if not expected or event > 190:
            stream.close()
            streams[index] = start()
    for stream, _ in streams:
        stream.close()
    load = engine.load()
    assert (load.running, load.waiting, load.pages_in_use) == (0, 0, 0)
    assert load.cached_tokens > 0 and (readers > 1 or load.accepted_tokens > 0)


def rows_for(engine, prompt):
    before = engine.device.rows
    list(draws(engine, prompt, 1))
    return engine.device.rows - before


def test_every_shared_token_is_reused_and_no_conversation_is_lost():
    engine, _ = make_engine({0: CONTEXT})
    first, second = [0] * 10 + [1] * 9, [0] * 10 + [2] * 5
    assert [rows_for(engine, each) for each in (first, second, [*first, 0], [*second, 0], first)] == [19, 5, 1, 1, 1]


def test_a_sequence_may_fill_the_whole_cache_and_go_back_in_its_last_page():
    engine, _ = make_engine({0: CONTEXT})
    assert [rows_for(engine, [0] * (CONTEXT - 2) + [last]) for last in (0, 1)] == [CONTEXT - 1, 1]


def test_a_sliding_layer_holds_only_its_window():
    engine, _ = make_engine({1: 6}, contexts=3)
    stream = draws(engine, [1] * 50, 10)
    next(stream), next(stream)
    assert engine.load().pages_in_use <= 3


def test_an_interrupt_keeps_the_cache():
    engine, _ = make_engine({0: CONTEXT})
    stream = draws(engine, [1] * 30, 10)
    next(stream)
    engine.device.fault = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert rows_for(engine, [1] * 30) == 1


def test_a_fault_of_the_device_ends_every_request_with_its_reason():
    engine, _ = make_engine({0: CONTEXT})
    streams = [draws(engine, [token], 10) for token in range(2)]
    next(streams[0]), next(streams[1])
    engine.device.fault = KilnError("The GPU fell over.")
    for stream in streams:
        with pytest.raises(KilnError, match="fell over"):
            list(stream)
    assert engine.load().pages_in_use == 0


def test_an_interrupt_at_any_call_leaves_the_engine_whole():
    def interrupt_at(count):
        def trace(frame, event, argument):
            nonlocal count
            if (
                "kilnlm" in frame.f_globals["__name__"]
                and frame.f_code.co_name != "cancel"
                and (count := count - 1) == 0
            ):
                raise KeyboardInterrupt

        sys.settrace(trace)

    windows, prompt = {0: CONTEXT}, [1] * (CONTEXT - 2)
    for count in itertools.count(1):
        engine, limits = make_engine(windows)
        with contextlib.suppress(KeyboardInterrupt):
            interrupt_at(count)
            list(draws(engine, [0] * 9, 2))
            sys.settrace(None)
            break
        with ThreadPoolExecutor(1) as other:
            assert other.submit(list, draws(engine, prompt, 2)).result() == alone(limits, windows, prompt, 2)
    assert count > 50


def test_requests_that_wait_for_a_shared_prompt_look_it_up_twice(monkeypatch):
    engine, _ = make_engine({0: CONTEXT}, contexts=3)
    lookups, match = [], KvCache.match
    monkeypatch.setattr(KvCache, "match", lambda *given: lookups.append(given) or match(*given))
    jobs = [Generation(Request([1] * 62, Sampling(), 1), VOCABULARY) for _ in range(4)]
    for job in jobs:
        engine.start(job)
    engine.work_until(lambda: all(job.ended for job in jobs))
    assert len(lookups) == 1 + 3 * 2 and engine.device.rows < 62 + 3 * 16
