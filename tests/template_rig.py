"""Makes the same calls to a chat template in both runtimes."""

import json
import subprocess

from tokenizers import AddedToken, Tokenizer

from kilnlm import KilnError
from kilnlm.template import ChatTemplate
from kilnlm.tokenizer import Tokenizer as Ours
from text_cases import MODELS, ROOT, toy_tokenizer

# Added, but not marked as special.
UNMARKED = ["<|assistant|>", "<|system|>"]
SPECIAL = ["<|user|>", "<|tool|>", "<|end|>", "<|eot_id|>", "<|start_header_id|>"]
SPECIAL += ["<|end_header_id|>", "<start_of_turn>", "<end_of_turn>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]"]
TAGS = ["</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def _with_every_format():
    tokenizer = Tokenizer.from_str(toy_tokenizer("byte_level"))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in [*UNMARKED, *TAGS, "<b>", "\n\n"]])
    return tokenizer.to_str()


TOKENIZERS = {name: toy_tokenizer(name) for name in ("byte_level", "sentencepiece")} | {"all": _with_every_format()}
_ALL = {"context_length": 4096, "stop_token_ids": [], "special_tokens": {"bos_token": "<s>", "eos_token": "</s>"}}


def job(template, calls, model="all"):
    """Each call is a member's name, then its arguments."""
    manifest = _ALL if model == "all" else MODELS[model]["manifest"]
    return {"model": model, "manifest": manifest, "template": template, "calls": calls}


def template_of(job):
    manifest = job["manifest"]
    tokenizer = Ours(TOKENIZERS[job["model"]], manifest["stop_token_ids"], manifest["context_length"])
    return ChatTemplate(job["template"], manifest["special_tokens"], tokenizer)


def in_python(jobs):
    def result(template, name, *given):
        try:
            member = getattr(template, name)
            return member(*given) if callable(member) else member
        except KilnError as error:
            return {"error": str(error)}

    templates = map(template_of, jobs)
    return [[result(template, *call) for call in job["calls"]] for job, template in zip(jobs, templates, strict=True)]


def in_node(jobs):
    command = ["node", "--import", "tsx", "runtime_web/test/template_driver.ts"]
    inputs = json.dumps({"tokenizers": TOKENIZERS, "jobs": jobs}).encode()
    return json.loads(subprocess.run(command, input=inputs, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def in_both(jobs):
    """The results, once the runtimes agree on them. Their libraries word a template's failure differently."""
    python = in_python(jobs)
    for job, ours, theirs in zip(jobs, python, in_node(jobs), strict=True):
        for call, one, other in zip(job["calls"], ours, theirs, strict=True):
            assert _brief(one) == _brief(other), (job["template"], call)
    return python


def _brief(result):
    return result["error"].partition(":")[0] if isinstance(result, dict) else result
