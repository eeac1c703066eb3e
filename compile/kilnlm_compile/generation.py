"""How a checkpoint wants to be sampled, and where its replies end."""

from kilnlm.artifact import SamplingDefaults
from kilnlm_compile import progress
from kilnlm_compile.config import Config
from kilnlm_compile.tokenizer import TokenizerExport

# Sampling settings that kilnlm lacks, each with the value that turns it off.
UNSUPPORTED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}
UNSUPPORTED |= {"presence_penalty": 0, "frequency_penalty": 0}
# By the start of `model_type`. Only `generation_config.json` lists them all, and many copies of a model lack that file.
FAMILY_STOPS = {
    "llama": ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
    "phi3": ["<|endoftext|>", "<|end|>", "<|assistant|>"],
    "qwen": ["<|endoftext|>", "<|im_end|>"],
    "gemma": ["<eos>", "<end_of_turn>"],
}
# The default of many config classes. It stays in configs whose token 2 is plain text, such as Aquila's quotation mark.
LLAMA_EOS = 2


def sampling_defaults(generation: Config) -> SamplingDefaults:
    for key, off in UNSUPPORTED.items():
        if generation.values.get(key) not in (None, off):
            progress.say(f"Warning: {generation.path} suggests {key} {generation.values[key]}, which kilnlm lacks.")
    return SamplingDefaults(
        temperature=generation.number("temperature", 0.7) if generation.get("do_sample", bool, True) else 0.0,
        # Configs written for vLLM turn it off with -1.
        top_k=max(generation.get("top_k", int, 0), 0),
        top_p=generation.number("top_p", 1, high=1),
    )


def stop_token_ids(configs: list[Config], tokenizer: TokenizerExport, vocab_size: int) -> list[int]:
    """The union of every source, since each often names only some of the tokens that end a turn."""
    stops = set()
    for config in configs:
        value = config.values.get("eos_token_id")
        for token in value if isinstance(value, list) else [] if value is None else [value]:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise config.error("eos_token_id", f"holds {token!r}, which is not one of {vocab_size} token ids")
            stops.add(token)
    if tokenizer.eos_token_id is not None:
        if LLAMA_EOS not in tokenizer.added_ids.values():
            stops.discard(LLAMA_EOS)
        stops.add(tokenizer.eos_token_id)
    model_type = configs[0].get("model_type", str, "")
    usual = [name for family, names in FAMILY_STOPS.items() if model_type.startswith(family) for name in names]
    # A special token gives no text, so a stop string that is one has to stop as a token.
    names = {*usual, tokenizer.turn_end, *stop_strings(configs, tokenizer)}
    return sorted(stops | {token for name, token in tokenizer.added_ids.items() if name in names})


def stop_strings(configs: list[Config], tokenizer: TokenizerExport) -> list[str]:
    """Texts that end a reply, however the model spells them."""
    stops = set(tokenizer.stop_strings)
    for config in configs:
        value = config.values.get("stop_strings")
        stops.update([value] if isinstance(value, str) else config.get("stop_strings", list[str], []))
    return sorted(stops - {""})
