"""How a checkpoint wants to be sampled, and where its replies end."""

from kilnlm.artifact import SamplingDefaults
from kilnlm_compile import progress
from kilnlm_compile.config import Config

# Sampling settings that kilnlm lacks, each with the value that turns it off.
UNSUPPORTED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1, "num_beams": 1}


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


def stop_token_ids(configs: list[Config], tokenizer_eos: int | None, vocab_size: int) -> list[int]:
    """The union of every source, since each often names only some of the tokens that end a turn."""
    stops = set() if tokenizer_eos is None else {tokenizer_eos}
    for config in configs:
        value = config.values.get("eos_token_id")
        for token in value if isinstance(value, list) else [] if value is None else [value]:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise config.error("eos_token_id", f"holds {token!r}, which is not one of {vocab_size} token ids")
            stops.add(token)
    return sorted(stops)
