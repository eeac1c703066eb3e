"""Writes a Llama with random weights as a GGUF file, a tensor at a time."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# A prime count, so that no two rows are the same.
DISTINCT_BLOCKS = 100_003
# Where a block has its f16 scale, and the spread of the integers that it multiplies.
SCALES = {Type.Q4_0: (0, 4.6), Type.Q6_K: (-1, 1370)}


def write_random_gguf(path, shape, vocabulary, quantized):
    """`vocabulary` is a GGUF file with a tokenizer. The types are F16, or those of `llama-quantize` for Q4_0."""
    vocab_size, hidden, inner, layers, heads, kv_heads, head_dim, tied = shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    for key, field in gguf.GGUFReader(vocabulary).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)

    body, head = (Type.Q4_0, Type.Q6_K) if quantized else (Type.F16, Type.F16)
    tensors = {"token_embd": (head if tied else body, vocab_size, hidden), "output_norm": (Type.F32, hidden)}
    if not tied:
        tensors["output"] = head, vocab_size, hidden
    keys = body, kv_heads * head_dim, hidden
    layer = {"attn_norm": (Type.F32, hidden), "attn_q": (body, hidden, hidden), "attn_k": keys, "attn_v": keys}
    layer |= {"attn_output": (body, hidden, hidden), "ffn_norm": (Type.F32, hidden), "ffn_down": (body, hidden, inner)}
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (body, inner, hidden))
    tensors |= {f"blk.{index}.{name}": each for index in range(layers) for name, each in layer.items()}

    sizes = [gguf.quant_shape_to_byte_shape(dimensions, kind) for kind, *dimensions in tensors.values()]
    for (name, (kind, *_)), size in zip(tensors.items(), sizes, strict=True):
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.uint8), int(np.prod(size)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for (kind, *dimensions), size in zip(tensors.values(), sizes, strict=True):
        writer.write_tensor_data(np.resize(_blocks(rng, kind, dimensions[-1]).view(np.uint8), size))
    writer.close()


def _blocks(rng, kind, columns):
    if kind == Type.F32:
        return np.ones(columns, np.float32)
    normal = rng.standard_normal(DISTINCT_BLOCKS, np.float32) / columns**0.5
    if kind == Type.F16:
        return normal.astype(np.float16)
    blocks = rng.integers(2**16, size=(DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1] // 2), dtype=np.uint16)
    at, spread = SCALES[kind]
    blocks.view(np.float16)[:, at] = normal / spread
    return blocks
