"""Fills a folder that holds a config and a tokenizer with random bfloat16 weights: `random_checkpoint.py FOLDER`.

Names and shapes come from transformers. It writes a layer at a time, so any size fits in memory.
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

folder, places = Path(sys.argv[1]), {}
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
# A prime length, so that no two rows are the same.
noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def random_like(weight):
    if weight.ndim == 1:
        return torch.ones(weight.shape, dtype=torch.bfloat16)
    values = (noise.roll(len(places) * 7919) / weight.shape[1] ** 0.5).bfloat16()
    return values.repeat(-(-weight.numel() // len(values)))[: weight.numel()].view(weight.shape)


for number, (_, parameters) in enumerate(groupby(model.named_parameters(), lambda each: each[0].split(".")[:3])):
    file, tensors = f"model-{number:05}.safetensors", {}
    for name, weight in parameters:
        tensors[name], places[name] = random_like(weight), file
    save_file(tensors, folder / file, {"format": "pt"})
(folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
