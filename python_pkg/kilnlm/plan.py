"""A target's plan, as `plan.json` holds it. docs/artifact.md describes each field."""

from typing import Literal, NotRequired, TypedDict

Stage = Literal["layers", "head", "sample"]

STATE = "state"
LOGITS = "logits"
SAMPLED = "sampled"

TOKEN_COUNT, OUTPUT_COUNT = range(2)
TOKEN_ID, TOKEN_POSITION, TOKEN_PAGE_TABLE, TOKEN_WORDS = range(4)
OUTPUT_TOKEN, OUTPUT_TEMPERATURE, OUTPUT_TOP_K, OUTPUT_TOP_P, OUTPUT_SEED_LOW, OUTPUT_SEED_HIGH, OUTPUT_WORDS = range(7)
ROW_COUNT: dict[Stage, int] = {"layers": TOKEN_COUNT, "head": OUTPUT_COUNT, "sample": OUTPUT_COUNT}


class Buffer(TypedDict):
    bytes: int
    tensors: list[str]


class Kernel(TypedDict):
    writes: list[bool]
    source: NotRequired[str]


class Launch(TypedDict):
    kernel: str
    buffers: list[str]
    groups: int
    rows_per_group: int
    first_row: NotRequired[int]
    ends_submit: NotRequired[bool]


class Program(TypedDict):
    max_rows: int
    max_context: int
    launches: list[Launch]


class StateLayout(TypedDict):
    max_tokens: int
    max_outputs: int
    page_size: int
    pages: int
    tokens_at: int
    outputs_at: int
    pages_at: int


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
    libraries: NotRequired[list[Library]]
