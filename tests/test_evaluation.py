"""`kilnlm eval` against the same figures worked out by torch."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kilnlm
from checkpoints import CORPUS, make_checkpoint
from kilnlm.cli import main
from kilnlm_compile.pipeline import compile_model

TEXT = CORPUS.replace(". ", ".\n")
SIZE = 32


@pytest.fixture
def evaluate(tiny_artifact, tmp_path, capsys):
    def run(content, *options):
        (tmp_path / "text").write_bytes(content)
        command = [
            "eval",
            tiny_artifact,
            "--text",
            tmp_path / "text",
            "--device",
            "cpu",
            "--chunk-size",
            SIZE,
            "--json",
        ]
        status = main(list(map(str, [*command, *options])))
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out)

    return run


def test_figures_match_torch(evaluate, tiny_checkpoint, tiny_artifact):
    ids = torch.tensor(AutoTokenizer.from_pretrained(tiny_checkpoint).encode(TEXT))
    chunks = ids[: len(ids) // SIZE * SIZE].reshape(-1, SIZE)
    with torch.no_grad(), kilnlm.load(tiny_artifact, device="cpu") as model:
        original = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)(chunks).logits
        quantized = torch.stack([torch.tensor(model.logits(chunk.tolist())) for chunk in chunks])
    p, q = (logits[:, SIZE // 2 : -1].flatten(0, 1).log_softmax(-1) for logits in (original, quantized))
    targets = chunks[:, SIZE // 2 + 1 :].flatten()
    expected = {
        "scored_tokens": len(targets),
        "perplexity": torch.nn.functional.nll_loss(q, targets).exp().item(),
        "reference_perplexity": torch.nn.functional.nll_loss(p, targets).exp().item(),
        "mean_kl": torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
    }
    assert evaluate(TEXT.encode(), "--reference", tiny_checkpoint) == pytest.approx(expected, rel=2e-3)


def test_a_file_from_windows_scores_the_same(evaluate):
    assert evaluate((TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig")) == evaluate(TEXT.encode())


def test_chunks_can_be_limited(evaluate):
    assert evaluate(TEXT.encode(), "--chunks", 2)["scored_tokens"] == 2 * (SIZE // 2 - 1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"short", [], "fewer than one chunk of 32"),
        (TEXT.encode("utf-16"), [], "is not UTF-8 text"),
        (TEXT.encode("utf-16-le"), [], "is not UTF-8 text"),
        (TEXT.encode(), ["--chunk-size", 513], "must be 3 to 512 tokens"),
        (TEXT.encode(), ["--chunks", 0], "at least 1"),
    ],
    ids=["short", "utf-16", "utf-16 unmarked", "long chunk", "no chunks"],
)
def test_bad_input_is_named(evaluate, content, options, message):
    assert message in evaluate(content, *options)


def test_a_reference_with_other_tokens_is_refused(evaluate, tmp_path):
    other = compile_model(
        make_checkpoint(tmp_path / "other", vocab_size=280), tmp_path / "out", targets=["cpu"], calibrate=False
    )
    assert "another tokenizer" in evaluate(TEXT.encode(), "--reference", other.folder)
