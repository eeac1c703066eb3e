"""`kilnlm eval`: measures what a model lost to quantization."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from kilnlm.cli import arguments as shared
from kilnlm.cli.compiler import artifact_for
from kilnlm.cli.terminal import note, show
from kilnlm.errors import KilnError

LINES = {
    "scored_tokens": "scored tokens         {}",
    "perplexity": "perplexity            {:.4f}",
    "reference_perplexity": "reference perplexity  {:.4f}",
    "mean_kl": "mean KL divergence    {:.5f}",
    "top1_agreement": "same top token        {:.1%}",
}


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("eval", help="measure perplexity, and the distance from a reference")
    shared.add_model_arguments(parser, chats=False, generates=False)
    parser.add_argument("--text", type=Path, metavar="FILE", required=True, help="UTF-8 text to predict")
    parser.add_argument("--reference", metavar="MODEL", help="an artifact, or a checkpoint to compile in f16")
    parser.add_argument("--chunk-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    parser.add_argument("--chunks", type=int, metavar="N", help="stop after this many chunks (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm import evaluation, load
    from kilnlm.corpus import read_text

    if arguments.chunks is not None and arguments.chunks < 1:
        raise KilnError("--chunks must be at least 1.")
    text = read_text(arguments.text)
    with ExitStack() as models:
        model, reference = models.enter_context(shared.load_model(arguments)), None
        chunks = evaluation.chunks_for(model, text, arguments.chunk_size)[: arguments.chunks]
        if arguments.reference:
            folder = artifact_for(arguments.reference, "f16", arguments.device)
            reference = models.enter_context(load(folder, arguments.device, arguments.threads))
            evaluation.check_comparable(model, reference, arguments.chunk_size)
        scores = evaluation.score(model, _counted(chunks), reference)
    lines = (line.format(scores.get(name)) for name, line in LINES.items() if name in scores)
    show(json.dumps(scores, indent=2) if arguments.json else "\n".join(lines))


def _counted(chunks: list[list[int]]) -> Iterator[list[int]]:
    for number, chunk in enumerate(chunks, 1):
        if sys.stderr.isatty():
            print(f"chunk {number} of {len(chunks)}", end="\r", file=sys.stderr)
        yield chunk
    note(f"Scored {len(chunks)} chunk{'s' * (len(chunks) > 1)} of {len(chunks[0])} tokens.")
