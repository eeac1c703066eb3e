"""The binary interface of a CPU library, which the compiler builds to and the runtime calls."""

import platform

RUN = "kilnlm_run"
"""`(control, scratch, launches, count, rows, tail, unread)`: run launches in order, with whichever workers are serving.

Those from number `tail` on may leave out the first `unread` rows.
"""
SERVE = "kilnlm_serve"
"""`(control, scratch)`: take tasks until nothing has run for a few milliseconds."""

MAX_BINDINGS = 8
SCRATCH_BYTES = 4 * 2**20
# A thread's scratch starts with a cache line of 32-bit settings.
STREAMS_PAST_CACHE = 0
"""Whether to prefetch as non-temporal what a step reads only once."""

# A launch is a row of 64-bit words.
LAUNCH_KERNEL, LAUNCH_GROUPS, LAUNCH_ROWS_PER_GROUP, LAUNCH_FIRST_ROW, LAUNCH_BUFFERS = range(5)
LAUNCH_WORDS = LAUNCH_BUFFERS + MAX_BINDINGS

# So is the control block. Words that are written at different times lie 128 bytes apart.
THREADS, YIELD = range(2)
UNCLAIMED, LAUNCH, TASKS, FIRST, UNITS = range(16, 21)
UNFINISHED, RUNNING = range(32, 34)
CONTROL_WORDS = 48


def this_platform() -> str:
    system, machine = platform.system().lower(), platform.machine().lower()
    names = {"darwin": "macos", "amd64": "x86_64", "aarch64": "arm64"}
    return f"{names.get(system, system)}-{names.get(machine, machine)}"
