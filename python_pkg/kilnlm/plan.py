"""A target's plan, as `plan.json` holds it. docs/artifact.md describes each field."""

from typing import Literal, NotRequired, TypedDict

Stage = Literal["layers", "head", "sample", "copy"]

STATE = "state"
LOGITS = "logits"
SAMPLED = "sampled"

# What a WGSL variant may need.
F16, SUBGROUPS, PACKED_DOT, LARGE_WORKGROUPS = "shader-f16", "subgroups", "packed-dot", "large-workgroups"
LARGE_WORKGROUP_BYTES, LARGE_WORKGROUP_THREADS = 32 * 2**10, 512

TOKEN_COUNT, OUTPUT_COUNT, COPY_FROM, COPY_TO, HEADER_WORDS = range(5)
TOKEN_ID, TOKEN_POSITION, TOKEN_PAGE_TABLE, TOKEN_LONG_ROPE, TOKEN_WORDS = range(5)
OUTPUT_TOKEN, OUTPUT_SEED_LOW, OUTPUT_SEED_HIGH, OUTPUT_TOP_K, OUTPUT_MIROSTAT, OUTPUT_LOGPROBS = range(6)
OUTPUT_TEMPERATURE, OUTPUT_TFS_Z, OUTPUT_TYPICAL_P, OUTPUT_TOP_P, OUTPUT_MIN_P = range(6, 11)
OUTPUT_REPETITION_PENALTY, OUTPUT_FREQUENCY_PENALTY, OUTPUT_PRESENCE_PENALTY = range(11, 14)
OUTPUT_MIROSTAT_TAU, OUTPUT_MIROSTAT_ETA, OUTPUT_MU = range(14, 17)
OUTPUT_MASK_AT, OUTPUT_ENTRIES_AT, OUTPUT_ENTRIES, OUTPUT_OWN_USE, OUTPUT_TARGET, OUTPUT_WORDS = range(17, 23)
ENTRY_TOKEN, ENTRY_BIAS, ENTRY_USES, ENTRY_WORDS = range(4)
MAX_OUTPUTS, MAX_BIASES, MAX_TOP_LOGPROBS = 32, 1024, 20
# The `sampled` buffer has the ids of all outputs, and then the details of each.
DETAIL_MU, DETAIL_LOGIT, DETAIL_LOG_TOTAL, DETAIL_TOP_IDS = range(4)
DETAIL_TOP_LOGITS = DETAIL_TOP_IDS + MAX_TOP_LOGPROBS
DETAIL_WORDS = DETAIL_TOP_LOGITS + MAX_TOP_LOGPROBS
RESULT_WORDS = MAX_OUTPUTS + DETAIL_WORDS
ROW_COUNT: dict[Stage, int] = {"layers": TOKEN_COUNT, "head": OUTPUT_COUNT, "sample": OUTPUT_COUNT}
# An entry of a page table has the page of the full layers in its low half, and of the sliding ones in its high half.
PAGE_BITS = 16
# A result passes its check if it is within this many steps of the stored value.
CHECK_STEPS = 16


class Buffer(TypedDict):
    bytes: int
    tensors: list[str]
    page_bytes: NotRequired[int]
    sliding: NotRequired[bool]


class Kernel(TypedDict):
    writes: list[bool]
    source: NotRequired[str]
    threads: NotRequired[int]


class Launch(TypedDict):
    kernel: str
    buffers: list[str]
    groups: int
    rows_per_group: int
    first_row: NotRequired[int]
    ends_submit: NotRequired[bool]
    choice: NotRequired[str]


class Program(TypedDict):
    max_rows: int
    max_context: int
    launches: list[Launch]
    tail: NotRequired[int]
    """From this launch on nothing is cached, so only tokens whose logits are read need the work."""


class Variant(TypedDict):
    name: str
    needs: list[str]
    launches: list[Launch]


class Fill(TypedDict):
    buffer: str
    at: int
    words: int
    keep: int
    force: int


class Expected(TypedDict):
    buffer: str
    half: bool
    at: list[int]
    step: float
    values: list[int]


class Check(TypedDict):
    rows: int
    depth: int
    fills: list[Fill]
    expected: list[Expected]


class Choice(TypedDict):
    variants: list[Variant]
    rows: int
    depth: int
    check: Check


class StateLayout(TypedDict):
    max_tokens: int
    max_outputs: int
    page_size: int
    pages: int
    tokens_at: int
    outputs_at: int
    lists_at: int
    words: int
    max_pages: NotRequired[int]
    window: NotRequired[int]
    window_pages: NotRequired[int]
    rope_switch: NotRequired[int]


class Library(TypedDict):
    file: str
    platform: str
    isa: str
    features: list[str]


class Plan(TypedDict):
    buffers: dict[str, Buffer]
    kernels: dict[str, Kernel]
    stages: dict[Stage, list[Program]]
    state: StateLayout
    logits_stride: int
    choices: NotRequired[dict[str, Choice]]
    libraries: NotRequired[list[Library]]


def is_lookup(launch: Launch) -> bool:
    """It binds a whole embedding, and reads a row for each token."""
    return launch["kernel"].startswith("embed")
