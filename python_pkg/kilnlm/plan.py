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
OUTPUT_TOKEN, OUTPUT_TEMPERATURE, OUTPUT_TOP_K, OUTPUT_TOP_P, OUTPUT_SEED_LOW, OUTPUT_SEED_HIGH, OUTPUT_WORDS = range(7)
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
