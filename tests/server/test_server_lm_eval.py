"""EleutherAI's evaluation harness, if `lm-eval` is on the PATH: `pip install "lm-eval[api]" transformers`."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not shutil.which("lm-eval"), reason="lm-eval is not installed")]

QUESTIONS = ["The potter stacks the", "The fire burns until the", "The assistant writes an"]
CHOICES = ["kiln", "morning", "answer"]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "reply",
        "generation_kwargs": {"until": ["never written"], "max_gen_toks": 8, "temperature": 0},
    },
}


def test_a_likelihood_task_and_a_generation_task(server, tiny_checkpoint, tmp_path):
    model = server.model
    replies = [model.batch([model.generate(text, max_tokens=8, temperature=0)])[0].text for text in QUESTIONS]
    rows = [{"question": QUESTIONS[label], "label": label, "reply": replies[label]} for label in range(3)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        metrics = [{"metric": "acc" if name == "choose" else "exact_match"}]
        task = {"task": name, "doc_to_text": "question", "metric_list": metrics, **data, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    settings = f"base_url={server.url}/v1/completions,model={tiny_checkpoint},tokenizer_backend=huggingface"
    line = ["lm-eval", "--model", "local-completions", "--model_args", f"{settings},num_concurrent=2,max_length=512"]
    line += ["--tasks", "choose.yaml,write.yaml", "--batch_size", "2", "--log_samples", "--output_path", "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    done = subprocess.run(line, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]

    def responses(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        return [json.loads(sample)["filtered_resps"] for sample in path.read_bytes().splitlines()]

    assert responses("write") == [[reply] for reply in replies]
    for question, scores in zip(QUESTIONS, responses("choose"), strict=True):
        for choice, (score, _) in zip(CHOICES, scores, strict=True):
            ids, start = model.tokenizer.encode(f"{question} {choice}"), len(model.tokenizer.encode(question))
            logits = model.logits(ids)
            logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            assert float(score) == pytest.approx(
                sum(logprobs[at - 1, ids[at]] for at in range(start, len(ids))), abs=0.01
            )
