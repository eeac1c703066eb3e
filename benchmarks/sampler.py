"""Times the `sample` stage alone, on the logits that follow a prompt: `sampler.py DIR [--device D] [--threads N]`."""

import argparse
import statistics
import time
from pathlib import Path

import kilnlm
from kilnlm import plan
from kilnlm.devices.base import Call
from kilnlm.sampling import Request, Sampler, Sampling
from kilnlm.state import HostState

PROMPT = Path(__file__).with_name("texts").joinpath("chat.txt").read_text("utf-8")[:1000] + "\n\nOnce there was a"
SETTINGS = [
    {"temperature": 0},
    {},
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"typical_p": 0.9},
    {"tfs_z": 0.95},
    {"mirostat": 1},
    {"mirostat": 2},
    {"temperature": 0, "logprobs": True, "top_logprobs": 20},
]
# Enough calls in one submit to hide the cost of submitting.
CALLS, SAMPLES = 50, 7


def microseconds(device, state):
    started = time.perf_counter()
    device.submit(state.used(), [Call("sample", 0, 1)] * CALLS)
    device.read(plan.SAMPLED, 4)()
    return (time.perf_counter() - started) / CALLS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with kilnlm.load(arguments.artifact, arguments.device, arguments.threads) as model:
        size, prompt = model.artifact.manifest["spec"]["vocab_size"], model.generator.encode_prompt(PROMPT)
        list(model.generate(prompt, max_tokens=1))
        state = HostState(model.artifact.plan(model.device.name)["state"])
        state.words[plan.OUTPUT_COUNT], state.tokens[0, plan.TOKEN_POSITION] = 1, len(prompt) - 1
        print(f"{model.device.name} ({model.device.description}), {size:,} tokens; temperature 0.7 unless it is given")
        for settings in SETTINGS:
            state.clear_lists()
            Sampler(Request(prompt, Sampling(**{"temperature": 0.7} | settings), 1), size).write(state, 0)
            median = statistics.median(microseconds(model.device, state) for _ in range(SAMPLES))
            print(f"{median:8.1f} µs  {settings}")


if __name__ == "__main__":
    main()
