"""A user's text file, as chunks of tokens to evaluate or calibrate on."""

from itertools import takewhile
from pathlib import Path

import tokenizers

from kilnlm.errors import KilnError

MAX_TEXT_BYTES = 16 * 2**20


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except UnicodeDecodeError as error:
        raise KilnError(f"{path} is not UTF-8 text: {error}") from error
    except OSError as error:
        raise KilnError(f"Cannot read {path}: {error.strerror}") from error
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise KilnError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    if "\0" in text:
        raise KilnError(f"{path} is not UTF-8 text: it holds NUL bytes.")
    return text.removesuffix("\n")


def cut_chunks(tokenizer_json: bytes, text: str, size: int) -> list[list[int]]:
    """Whole chunks only. If the tokenizer uses a BOS, it replaces each chunk's first token."""
    encoding = tokenizers.Tokenizer.from_buffer(tokenizer_json).encode(text)
    ids, bos = encoding.ids, len(list(takewhile(bool, encoding.special_tokens_mask)))
    if len(ids) < size:
        raise KilnError(f"The text has {len(ids)} tokens, fewer than one chunk of {size}.")
    return [ids[:bos] + ids[start + bos : start + size] for start in range(0, len(ids) - size + 1, size)]
