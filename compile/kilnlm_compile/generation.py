"""How a checkpoint wants to be sampled, and where its replies end."""

from typing import cast

from kilnlm.artifact import SamplingDefaults
from kilnlm.options import RULES
from kilnlm.sampling import Sampling
from kilnlm_compile import progress
from kilnlm_compile.config import Config
from kilnlm_compile.tokenizer import TokenizerExport

# The model's suggestions that the manifest passes on, if they are not off.
OPTIONAL = ("min_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
# Sampling settings that kilnlm lacks, each with the value that turns it off.
UNSUPPORTED = {"no_repeat_ngram_size": 0, "num_beams": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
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
    defaults = {
        "temperature": generation.get("temperature", float, 0.7) if generation.get("do_sample", bool, True) else 0.0,
        # Configs written for vLLM turn it off with -1.
        "top_k": max(generation.get("top_k", int, 0), 0),
        "top_p": generation.get("top_p", float, 1.0),
    }
    for key in OPTIONAL:
        if (value := generation.get(key, float, getattr(Sampling, key))) != getattr(Sampling, key):
            defaults[key] = value
    for key, value in defaults.items():
        expected, accepts = RULES[key]
        if not accepts(value):
            raise generation.error(key, f"is {value}, not {expected}")
    return cast(SamplingDefaults, defaults)


def stop_token_ids(configs: list[Config], tokenizer: TokenizerExport, vocab_size: int) -> list[int]:
    """The union of every source, since each often names only some of the tokens that end a turn."""
    stops = set()
    for config in configs:
        for token in config.one_or_more("eos_token_id"):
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
