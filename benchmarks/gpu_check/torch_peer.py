"""The same decoder in PyTorch: joined matrices, compiled glue, fused attention, and a CUDA graph for each step.

It is given the easy end of everything: a contiguous cache, a fixed position, no sampling and no reading back.
"""

import statistics

import torch
from torch.nn import functional

GROUP = 32
FLOAT = {"device": "cuda", "dtype": torch.bfloat16}


def dense(rows, columns):
    weights = torch.randn(rows, columns, **FLOAT) / columns**0.5
    return lambda x: functional.linear(x, weights)


def four_bit(rows, columns):
    codes = torch.randint(256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes, 8 if columns % 128 == 0 else 4)
    scales_and_zeros = torch.randn(columns // GROUP, rows, 2, **FLOAT) / (5 * columns**0.5)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales_and_zeros)


@torch.compile(dynamic=False)
def add_and_norm(hidden, update, gain):
    hidden = hidden + update
    return hidden, functional.rms_norm(hidden, gain.shape, gain, 1e-5)


@torch.compile(dynamic=False)
def rotate_and_cache(projected, cosines, sines, keys, values):
    """`keys` and `values` are the new tokens' places in the cache, as `[token, head, dim]`."""
    kv_heads, dim = keys.shape[1:]
    heads = projected.view(len(projected), -1, dim)
    low, high = heads[:, :-kv_heads].chunk(2, -1)
    rotated = torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)
    keys.copy_(rotated[:, -kv_heads:])
    values.copy_(heads[:, -kv_heads:])
    return rotated[:, :-kv_heads].contiguous()


@torch.compile(dynamic=False)
def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return functional.silu(gate) * up


class Decoder:
    def __init__(self, spec, matrix):
        self.spec, hidden, dim = spec, spec["hidden_size"], spec["head_dim"]
        width, inner = spec["heads"] * dim, spec["intermediate_size"]
        shapes = (width + 2 * spec["kv_heads"] * dim, hidden), (hidden, width), (2 * inner, hidden), (hidden, inner)
        self.layers = [[matrix(*shape) for shape in shapes] for _ in range(spec["layers"])]
        self.caches = [
            [torch.randn(spec["max_positions"], spec["kv_heads"], dim, **FLOAT) for _ in "kv"] for _ in self.layers
        ]
        self.head, self.gain = matrix(spec["vocab_size"], hidden), torch.ones(hidden, **FLOAT)

    def step(self, hidden, angles, depth):
        tokens, update = len(hidden), torch.zeros_like(hidden)
        for (qkv, out, gate_up, down), cache in zip(self.layers, self.caches, strict=True):
            hidden, x = add_and_norm(hidden, update, self.gain)
            queries = rotate_and_cache(qkv(x), *angles, *(each[depth : depth + tokens] for each in cache))
            seen = (each[None].transpose(1, 2) for each in (queries, *(each[: depth + tokens] for each in cache)))
            attended = functional.scaled_dot_product_attention(*seen, is_causal=tokens > 1, enable_gqa=True)
            hidden, x = add_and_norm(hidden, out(attended.transpose(1, 2).reshape(tokens, -1)), self.gain)
            update = down(swiglu(gate_up(x)))
        return self.head(add_and_norm(hidden, update, self.gain)[1][-1:]).argmax(-1)

    def speed(self, tokens, depth):
        hidden = torch.randn(tokens, self.spec["hidden_size"], **FLOAT)
        angles = [torch.rand(tokens, 1, self.spec["head_dim"] // 2, **FLOAT) for _ in range(2)]
        self.step(hidden, angles, depth)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step(hidden, angles, depth)
        seconds = []
        for _ in range(15 if tokens == 1 else 3):
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            graph.replay()
            after.record()
            after.synchronize()
            seconds.append(before.elapsed_time(after) / 1000)
        return tokens / statistics.median(seconds)


@torch.inference_mode()
def report(model, work):
    if not torch.cuda.is_available():
        print("  this PyTorch was built without CUDA")
        return
    name, matrix = ("int4", four_bit) if model["quant"] == "q4" else ("bf16", dense)
    decoder = Decoder(model["spec"], matrix)
    print(f"  PyTorch {torch.__version__}, {name}: prefill {decoder.speed(work['prompt_tokens'], 0):,.0f} tok/s")
    for depth in work["depths"]:
        print(f"  depth {depth:,}: decode {decoder.speed(1, depth + work['tokens'] // 2):,.1f} tok/s")
