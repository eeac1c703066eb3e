"""Folds a checkpoint's tokenizer files into one tokenizer, and chat templates, that both runtimes read alike."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from kilnlm.artifact import TOKENIZER_FILE
from kilnlm.errors import KilnError
from kilnlm.jsonfile import read_json
from kilnlm.template_files import declared_stops, template_file, template_names, turn_end
from kilnlm_compile import progress
from kilnlm_compile.chat_templates import built_in_template, saved_templates
from kilnlm_compile.config import Config
from kilnlm_compile.tokenizer_json import tokenizer_json
from kilnlm_compile.vocabulary import Settings, read_vocabulary

SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"

_NO_CONFIG = Config(Path(), {})
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Far more ids than any real tokenizer skips.
_MAX_GAP = 4096
# The rows that follow Aquila's `vocab.json`, which its makers' tokenizer folder does not list.
AQUILA_WORDS = 100_000
AQUILA_TOKENS = ("<|startofpiece|>", "<|endofpiece|>", "<|LDWANG|>", "[MASK]", "[gMASK]", "[sMASK]", "[CLS]", "</s>")


@dataclass(frozen=True)
class TokenizerExport:
    files: dict[str, bytes]
    special_tokens: dict[str, str]
    """The chat template's variables, such as `bos_token`."""
    eos_token_id: int | None
    size: int
    """One more than the highest id."""
    added_ids: dict[str, int]
    """The tokens that are matched whole, which every control token is."""
    turn_end: str = ""
    """The added token that the chat template puts after a reply, or nothing."""
    stop_strings: tuple[str, ...] = ()
    """Those that the chat template declares."""

    @property
    def templates(self) -> dict[str, str]:
        return {name: self.files[template_file(name)].decode() for name in template_names(self.files)}

    def with_templates(self, templates: Mapping[str, str]) -> "TokenizerExport":
        """These in place of the ones that it has. A name becomes that of a file, as it does a key in GGUF."""
        files = {TOKENIZER_FILE: self.files[TOKENIZER_FILE]}
        for name, source in templates.items():
            files[template_file(re.sub(r"(?a)\W", "_", name) or "_")] = source.encode()
        usual = templates.get("default", "")
        ending = turn_end(usual, self.special_tokens, self.added_ids)
        return replace(self, files=files, turn_end=ending, stop_strings=tuple(declared_stops(usual)))


def export_tokenizer(folder: Path, name: str = "", config: Config = _NO_CONFIG) -> TokenizerExport:
    """The model's name and config settle what its tokenizer files leave open."""
    try:
        settings = _read_settings(folder)
        templates = saved_templates(folder, settings)
        model_type = config.get("model_type", str, "")
        tokenizer, defaults = read_vocabulary(folder, settings, model_type, templates.get("default", ""))
        # A `tokenizer.json` is the authority on its own tokens. The other forms do not record how theirs match.
        _add_listed_tokens(tokenizer, settings, override=not (folder / TOKENIZER_FILE).is_file())
        return export_loaded(tokenizer, defaults | settings, templates, name, config)
    except KilnError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise KilnError(f"{folder / SETTINGS_FILE} is not valid: {error}") from error


def export_loaded(
    tokenizer: Tokenizer, settings: Settings, templates: Mapping[str, str], name: str, config: Config
) -> TokenizerExport:
    """The same for a tokenizer from elsewhere. `settings` has keys of `tokenizer_config.json`, such as `eos_token`."""
    # Where a file does list them, it may not say that they are control tokens, nor that the model is Aquila.
    listed = all(tokenizer.token_to_id(name) == index for index, name in enumerate(AQUILA_TOKENS, AQUILA_WORDS))
    model_type = "aquila" if listed else config.get("model_type", str, "")
    templates = {key: source for key, source in templates.items() if source}
    if not templates and (source := built_in_template([name, config.get("_name_or_path", str, "")], model_type)):
        templates = {"default": source}
    if getattr(tokenizer.model, "dropout", None):
        raise KilnError(f"{TOKENIZER_FILE} has BPE dropout on, which makes token ids random. Set `dropout` to null.")
    special_tokens = _special_tokens(settings)
    is_aquila = model_type == "aquila" or special_tokens.get("bos_token") == "[CLS]"
    if listed or (is_aquila and tokenizer.get_vocab_size() == AQUILA_WORDS):
        tokenizer.add_special_tokens(list(AQUILA_TOKENS))
    added = _added_tokens(tokenizer)
    unnamed = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    named = [*special_tokens.values(), *(map(_content, unnamed) if isinstance(unnamed, list) else [])]
    tokenizer.add_special_tokens([added.get(content, content) for content in named])
    if settings.get("add_bos_token") is False:
        tokenizer.post_processor = TemplateProcessing(single="$A")
    elif settings.get("add_bos_token") and (bos := special_tokens.get("bos_token")):
        tokenizer.post_processor = TemplateProcessing([bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))])

    added_ids = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
    files = {TOKENIZER_FILE: tokenizer_json(tokenizer)}
    eos_token_id = added_ids[special_tokens["eos_token"]] if "eos_token" in special_tokens else None
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    return TokenizerExport(files, special_tokens, eos_token_id, size, added_ids).with_templates(templates)


def within_vocabulary(export: TokenizerExport, rows: int, config: Config) -> TokenizerExport:
    """Without the added tokens that the model has no row for, such as Gemma-3-1B's image token. They become text."""
    if export.size <= rows:
        return export
    spare = {content for content, token_id in export.added_ids.items() if token_id >= rows}
    needed = {export.turn_end, *map(export.special_tokens.get, ("bos_token", "eos_token"))}
    record = json.loads(export.files[TOKENIZER_FILE])
    record["added_tokens"] = [token for token in record["added_tokens"] if token["content"] not in spare]
    tokenizer = Tokenizer.from_str(json.dumps(record))
    size = max(tokenizer.get_vocab().values()) + 1
    if size > rows or spare & needed:
        raise config.error("vocab_size", f"is {rows}, but the tokenizer has {export.size} tokens")
    progress.say(
        f"Warning: the model has no rows for {', '.join(sorted(spare)[:5])}, which will be read as plain text."
    )
    return replace(
        export,
        files=export.files | {TOKENIZER_FILE: tokenizer_json(tokenizer)},
        special_tokens={name: content for name, content in export.special_tokens.items() if content not in spare},
        added_ids={content: token_id for content, token_id in export.added_ids.items() if content not in spare},
        size=size,
    )


def _read_settings(folder: Path) -> Settings:
    def read(name: str, shape: object = dict) -> Settings:
        return read_json(folder / name, shape) if (folder / name).is_file() else {}

    settings, older = read(SETTINGS_FILE), read(SPECIAL_TOKENS_FILE)
    # As in transformers, the older files count only where the config does not list its added tokens.
    if settings.get("added_tokens_decoder"):
        return {**older, **settings}
    # A `tokenizer.json` holds these already.
    added = {} if (folder / TOKENIZER_FILE).is_file() else read(ADDED_TOKENS_FILE, dict[str, int])
    listed = {token_id: {"content": content} for content, token_id in added.items()}
    return {**settings, **older, "added_tokens_decoder": listed}


def _add_listed_tokens(tokenizer: Tokenizer, settings: Settings, *, override: bool) -> None:
    """The library numbers tokens as they come, so they go in by id, with stand-ins for the ids that are skipped."""
    present = _added_tokens(tokenizer)
    for token_id, entry in sorted((int(key), entry) for key, entry in settings["added_tokens_decoder"].items()):
        content = entry["content"]
        if tokenizer.token_to_id(content) is None and tokenizer.id_to_token(token_id) is None:
            skipped = range(tokenizer.get_vocab_size(), token_id)[:_MAX_GAP]
            tokenizer.add_special_tokens([f"<|unused {index}|>" for index in skipped])
        if override or content not in present:
            # What was special stays so, unless the entry says otherwise.
            flags = {"special": content in present and present[content].special}
            flags |= {flag: entry[flag] for flag in _MATCHING_FLAGS if flag in entry}
            if override:
                # Where a space is put in front of each text, a normalized token would match only after a space.
                flags["normalized"] = content in present and present[content].normalized
            tokenizer.add_tokens([AddedToken(content, **flags)])
        if (actual := tokenizer.token_to_id(content)) != token_id:
            raise KilnError(
                f"The tokenizer's files disagree on the id of {content!r}: {SETTINGS_FILE} or {ADDED_TOKENS_FILE} "
                f"gives {token_id}, and the vocabulary makes it {actual}."
            )


def _added_tokens(tokenizer: Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}


def _special_tokens(settings: Settings) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    return {
        name: _content(token)
        for name, token in sorted(entries.items())
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
