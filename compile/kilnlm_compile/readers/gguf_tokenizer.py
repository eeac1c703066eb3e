"""Builds a tokenizer and a chat template from GGUF metadata."""

from tokenizers import AddedToken, Tokenizer

from kilnlm.errors import KilnError
from kilnlm_compile import progress
from kilnlm_compile.config import Config
from kilnlm_compile.generation import FAMILY_STOPS
from kilnlm_compile.readers.gguf_config import section
from kilnlm_compile.tokenizer import AQUILA_TOKENS, AQUILA_WORDS, TokenizerExport, export_loaded
from kilnlm_compile.vocabulary.byte_level import GPT2_WORDS, LLAMA3, O200K, QWEN, TEKKEN, Splitter, byte_level_tokenizer
from kilnlm_compile.vocabulary.pieces import SPACE, Kind, tokenizer_from_pieces

# A file records only a name for its way of splitting text.
SPLITTERS = {
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2": Splitter((GPT2_WORDS,)),
    "smollm": Splitter((r"\p{N}", GPT2_WORDS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN),
    "gpt-4o": O200K,
    "tekken": TEKKEN,
}
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Some files call these plain text. llama.cpp overrules that too.
STOP_TOKENS = {token for tokens in FAMILY_STOPS.values() for token in tokens}
# Phi's other control tokens swallow the spaces after them, which a file does not record.
PHI_PLAIN_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


def gguf_tokenizer(metadata: Config, name: str, config: Config) -> TokenizerExport:
    own = section(metadata, "tokenizer.ggml")
    model = own.get("model", str)
    own.only("model", "llama", "gpt2")
    for key in "add_eos_token", "remove_extra_whitespaces":
        own.only(key, False)
    own.only("precompiled_charsmap")
    tokens, kinds = _tokens(own)
    template = metadata.get("tokenizer.chat_template", str, "")
    named = section(metadata, "tokenizer.chat_template")
    templates = {"default": template} | {key: named.get(key, str) for key in sorted(named.values)}
    # Aquila's files are older than the key that names a splitter, and give the wrong stop token.
    is_aquila = tuple(tokens[AQUILA_WORDS:][: len(AQUILA_TOKENS)]) == AQUILA_TOKENS
    try:
        if model == "llama":
            scores, prefix = own.get("scores", list[float])[: len(tokens)], own.get("add_space_prefix", bool, True)
            tokens = tokens if prefix else _with_marked_spaces(tokens)
            tokenizer = tokenizer_from_pieces(tokens, scores, kinds, add_prefix_space=prefix, chat_template=template)
            adds_bos = True
        else:
            splitter = SPLITTERS["gpt-2"] if is_aquila else _splitter(own)
            tokenizer, adds_bos = _byte_level(tokens, kinds, own.get("merges", list[str]), splitter), splitter.adds_bos
    except KilnError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise KilnError(f"{metadata.path}: its tokenizer is not valid: {error}.") from error
    if config.values.get("model_type") == "phi3":
        added = tokenizer.get_added_tokens_decoder().values()
        markers = [token for token in added if token.content not in PHI_PLAIN_TOKENS]
        tokenizer.add_tokens([AddedToken(t.content, rstrip=True, normalized=False, special=t.special) for t in markers])

    defaults = {"bos": 1, "eos": 2, "unknown": 0} if model == "llama" else {}
    settings: dict[str, object] = {"add_bos_token": own.get("add_bos_token", bool, adds_bos)}
    for variable, role in NAMED_TOKENS.items():
        if 0 <= (token_id := own.get(f"{role}_token_id", int, defaults.get(role, -1))) < len(tokens):
            settings[variable] = tokens[token_id]
    if is_aquila:
        settings |= {"bos_token": "[CLS]", "eos_token": "</s>"}
    return export_loaded(tokenizer, settings, templates, name, config)


def stop_ids(metadata: Config) -> list[int]:
    own = section(metadata, "tokenizer.ggml")
    return [own.values[key] for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in own.values]


def _tokens(own: Config) -> tuple[list[str], list[int]]:
    """Without the stand-ins for the embedding's padding rows."""
    tokens = own.get("tokens", list[str])
    kinds = own.get("token_type", list[int], [int(Kind.NORMAL)] * len(tokens))
    if len(kinds) != len(tokens):
        raise own.error("token_type", f"has {len(kinds)} entries for {len(tokens)} tokens")
    count = len(tokens)
    # Early converters marked them as unknown or user-defined.
    while count and (kinds[count - 1] == Kind.UNUSED or tokens[count - 1] == f"[PAD{count - 1}]"):
        count -= 1
    stops = {index for index, token in enumerate(tokens) if token in STOP_TOKENS}
    return tokens[:count], [Kind.CONTROL if index in stops else kind for index, kind in enumerate(kinds[:count])]


def _with_marked_spaces(tokens: list[str]) -> list[str]:
    """The converter writes Gemma's runs of spaces plainly, and SentencePiece matches them once they are marked."""
    taken = set(tokens)
    return [token if (marked := token.replace(" ", SPACE)) in taken else marked for token in tokens]


def _splitter(own: Config) -> Splitter:
    own.only("pre", *SPLITTERS)
    own.only("add_space_prefix", False)
    if "pre" not in own.values:
        progress.say(f"Warning: {own.path} does not say how to split text, so ids may be off. Convert the model again.")
    return SPLITTERS[own.get("pre", str, "default")]


def _byte_level(tokens: list[str], kinds: list[int], merges: list[str], splitter: Splitter) -> Tokenizer:
    vocab = {token: index for index, token in enumerate(tokens)}
    if len(vocab) < len(tokens):
        raise ValueError("a token is there more than once")
    pairs = [(left, right) for left, right in (merge.split(" ") for merge in merges)]
    tokenizer = byte_level_tokenizer(vocab, pairs, splitter)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != Kind.USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    return tokenizer
