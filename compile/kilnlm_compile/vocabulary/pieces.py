"""Builds a `tokenizers` BPE from SentencePiece pieces and scores, as `tokenizer.model` and GGUF files hold them."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kilnlm.template_files import sample_prompt

SPACE = "▁"


class Kind(IntEnum):
    """SentencePiece's numbers, which GGUF's `token_type` shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def tokenizer_from_pieces(
    pieces: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    *,
    add_prefix_space: bool = True,
    chat_template: str | None = None,
) -> Tokenizer:
    """A piece's id is its index. The result adds no BOS. Raises ValueError if the lists are no vocabulary.

    SentencePiece puts a space in front of each text, and so after each control token of a prompt. Some chat templates
    write that space themselves; with one of those, only the start of the prompt gets one.
    """
    if not len(pieces) == len(scores) == len(kinds):
        raise ValueError(f"there are {len(pieces)} pieces, {len(scores)} scores and {len(kinds)} types")
    vocab = {piece: index for index, piece in enumerate(pieces)}
    if len(vocab) < len(pieces):
        raise ValueError(f"the piece {Counter(pieces).most_common(1)[0][0]!r} is there more than once")

    def of(wanted: Kind) -> list[str]:
        return [piece for piece, kind in zip(pieces, kinds, strict=True) if kind == wanted]

    # GGUF files may call their padding unknown too.
    unknown = of(Kind.UNKNOWN)[:1]
    ranks = {piece: scores[vocab[piece]] for piece in of(Kind.NORMAL)}
    if len(set(ranks.values())) == 1:
        # A GGUF file made from `tokenizer.json` has no scores. Ids are in order of score, but for runs of spaces.
        ranks = {piece: -vocab[piece] if piece.strip(SPACE) else -len(pieces) for piece in ranks}
    merges = _merges(ranks)
    fallback = Kind.BYTE in kinds
    model = models.BPE(vocab, merges, unk_token=next(iter(unknown), None), fuse_unk=True, byte_fallback=fallback)
    tokenizer = Tokenizer(model)

    mark_spaces = normalizers.Replace(" ", SPACE)
    if not add_prefix_space:
        tokenizer.normalizer = mark_spaces
    elif chat_template and _writes_own_spaces(chat_template, of(Kind.CONTROL)):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), mark_spaces])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if add_prefix_space else steps)

    tokenizer.add_special_tokens(unknown + of(Kind.CONTROL))
    # Gemma's runs of spaces are among these, and match only once spaces are marked.
    tokenizer.add_tokens(
        [AddedToken(piece, normalized=SPACE in piece and not add_prefix_space) for piece in of(Kind.USER_DEFINED)]
    )
    return tokenizer


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Every way to make a piece of two others, best piece first.

    Runs of spaces share one score, and SentencePiece then merges leftmost first: the longest left part keeps growing.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _writes_own_spaces(chat_template: str, controls: list[str]) -> bool:
    stand_ins = dict.fromkeys(("bos_token", "eos_token"), controls[0]) if controls else {}
    prompt = sample_prompt(chat_template, stand_ins)
    return any(f"{control} " in prompt for control in controls)
