"""Tiny random checkpoints, saved by transformers as real ones are."""

import copy
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TINY_CONFIG = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
REAL_CONFIGS = sorted((Path(__file__).parents[2] / "shared/models/configs").glob("*/config.json"))
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CORPUS = (
    "The potter stacks the kiln in the evening, and the fire burns until the morning. "
    "The user asks a question, the system sets the rules, and the assistant writes an answer. "
    "Hello there, what is the weather like in the north of the country this winter?"
)


def make_checkpoint(folder, *, model_type="llama", seed=0, dtype="float32", max_shard_size="1GB", **config_overrides):
    """Save a random model with its tokenizer. Its weights are exact in bfloat16, float16 and float32 alike."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **copy.deepcopy(TINY_CONFIG | config_overrides))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            values = 1 + noise / 4
        else:
            # Each matrix keeps its input's size, and the last doubles it: logits have a spread of about 2.
            values = noise * (2 if "embed" in name or "lm_head" in name else 1) / weight.shape[1] ** 0.5
        weight.data = ((values * 2**20).round() / 2**20).bfloat16().float()
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(Path(folder), config.vocab_size)
    return Path(folder)


def save_tokenizer(folder, vocab_size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHATML)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def folder_contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
