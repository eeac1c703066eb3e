"""Replays launches on many threads, with no runtime library.

The caller of `run` posts each launch as a count of tasks, and takes tasks like any worker. It waits for the work
and never for a thread, so a worker that is asleep or has lost its core holds nothing up.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from kilnlm.devices import native
from kilnlm_compile.kernels.builder import Cell
from kilnlm_compile.kernels.cpu.builder import CpuBuilder
from kilnlm_compile.kernels.cpu.isa import Isa
from kilnlm_compile.kernels.cpu.prepare import TOKEN_BLOCK
from kilnlm_compile.kernels.vectors import Expr, convert, select

# A waiting thread spins this often before it starts to offer its core to others.
SPINS = 512
# An idle worker outlasts the gap between two tokens, then goes back to Python to sleep.
PATIENCE = SPINS + 4096
# WebAssembly can neither pause nor yield, so its spins are far shorter.
WASM_PATIENCE = 2**18
# More tasks than threads even out slow cores and uneven work. But each task starts with nothing prefetched, which
# shows when there is only one row.
TASKS_PER_THREAD, TASKS_PER_THREAD_FOR_ONE_ROW = 8, 2

_PAUSES = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    "arm64": ("@llvm.aarch64.isb(i32)", "@llvm.aarch64.isb(i32 15)"),
    "wasm32": ("@llvm.donothing()", "@llvm.donothing()"),
}


def _primitives(isa: Isa) -> str:
    """LLVM IR for what TIR lacks: atomics, calls through a pointer, and the spin-wait hint."""
    declaration, pause = _PAUSES[isa.architecture]
    buffers, numbers = range(native.MAX_BINDINGS + 1), "i32 %a, i32 %b, i32 %c"
    addresses, pointers = (", ".join(f"{name}{index}" for index in buffers) for name in ("i64 %at", "ptr %p"))
    casts = "".join(f"%p{index} = inttoptr i64 %at{index} to ptr\n " for index in buffers)
    bodies = {
        "i64 @load(i64 %at)": "%v = load atomic i64, ptr %p acquire, align 8\n ret i64 %v",
        "void @store(i64 %at, i64 %v)": "store atomic i64 %v, ptr %p release, align 8\n ret void",
        "i64 @add(i64 %at, i64 %v)": "%old = atomicrmw add ptr %p, i64 %v acq_rel\n ret i64 %old",
        "void @call(i64 %at)": "call i32 %p()\n ret void",
        f"void @launch(i64 %at, {addresses}, {numbers})": f"{casts}call void %p({pointers}, {numbers})\n ret void",
        "void @relax(i64 %at)": f"call void {pause}\n ret void",
    }
    functions = (f"define {head} {{\n %p = inttoptr i64 %at to ptr\n {body}\n}}" for head, body in bodies.items())
    return "\n".join([f"declare void {declaration}", *functions])


class _Pool(CpuBuilder):
    """Addresses and values are all int64."""

    @property
    def yields(self) -> bool:
        return self.isa.architecture != "wasm32"

    def build(self, name: str, emit: Callable[..., None], *names: str) -> Any:
        self.control, self.own_scratch, *rest = parameters = [tirx.Var(n, "int64") for n in ("control", "own", *names)]
        self._declarations.clear()
        with self._scope(lambda body: tirx.AttrStmt(0, "pragma_import_llvm", _primitives(self.isa), body)):
            emit(self, *rest)
        return self._function(name, parameters)

    def load(self, base: Expr, field: int) -> Expr:
        return self.let(tirx.call_extern("int64", "load", base + 8 * field))

    def add(self, field: int, amount: int) -> Expr:
        return self.let(tirx.call_extern("int64", "add", self.control + 8 * field, tirx.const(amount, "int64")))

    def do(self, primitive: str, *operands: Expr) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", primitive, *operands)))

    def post(self, field: int, value: Expr) -> None:
        self.do("store", self.control + 8 * field, tirx.const(value, "int64") if isinstance(value, int) else value)

    def execute(self, launch: Expr, first: Expr, end: Expr) -> None:
        buffers = (self.load(launch, native.LAUNCH_BUFFERS + index) for index in range(native.MAX_BINDINGS))
        numbers = (convert("int32", n) for n in (self.load(launch, native.LAUNCH_FIRST_ROW), first, end))
        self.do("launch", self.load(launch, native.LAUNCH_KERNEL), *buffers, self.own_scratch, *numbers)

    def work_or_wait(self, idle: Cell) -> None:
        idle.value += 1
        with self.when(self.load(self.control, native.UNCLAIMED) > 0):
            # A claim that comes too late takes the count below zero, where the next launch overwrites it.
            left = self.add(native.UNCLAIMED, -1)
            with self.when(left > 0):
                fields = native.LAUNCH, native.TASKS, native.FIRST, native.UNITS
                launch, tasks, first, units = (self.load(self.control, field) for field in fields)
                # Tasks go out last first: in causal attention those are the longest.
                self.execute(launch, *(first + tirx.truncdiv(task * units, tasks) for task in (left - 1, left)))
                self.add(native.UNFINISHED, -1)
                idle.value = 0
        with self.when(idle.value > 0):
            self.do("relax", self.control)
        if self.yields:
            with self.when(idle.value > SPINS):
                self.do("call", self.load(self.control, native.YIELD))


def _run(k: _Pool, launches: Expr, count: Expr, rows: Expr, tail: Expr, unread: Expr) -> None:
    threads = k.load(k.control, native.THREADS)
    wanted = k.let(threads * convert("int64", select(rows == 1, TASKS_PER_THREAD_FOR_ONE_ROW, TASKS_PER_THREAD)))
    k.post(native.RUNNING, 1)
    with k.loop(convert("int32", count)) as index:
        launch = k.let(launches + convert("int64", index) * (8 * native.LAUNCH_WORDS))
        per_group = k.load(launch, native.LAUNCH_ROWS_PER_GROUP)
        groups = k.load(launch, native.LAUNCH_GROUPS)
        # Whole blocks of any kernel, or one launch would read rows that the one before had left out.
        skipped = select(convert("int64", index) < tail, rows * 0, unread // TOKEN_BLOCK * TOKEN_BLOCK)
        first = k.let(groups * tirx.truncdiv(skipped, per_group))
        units = k.let(groups * tirx.truncdiv(rows + per_group - 1, per_group) - first)
        alone = tirx.any(units <= 1, threads == 1)
        with k.when(alone):
            k.execute(launch, first, first + units)
        with k.when(tirx.Not(alone)):
            # Tasks of one and of two units would be too unlike to come out even.
            tasks = k.let(select(units < 2 * wanted, units, wanted))
            fields = {native.LAUNCH: launch, native.TASKS: tasks, native.FIRST: first, native.UNITS: units}
            for field, value in (fields | {native.UNFINISHED: tasks, native.UNCLAIMED: tasks}).items():
                k.post(field, value)
            idle, unfinished = k.cell(0), k.cell(tasks)
            with k.repeat_while(unfinished.value > 0):
                k.work_or_wait(idle)
                unfinished.value = k.load(k.control, native.UNFINISHED)
    k.post(native.RUNNING, 0)


def _serve(k: _Pool) -> None:
    idle, patience = k.cell(0), PATIENCE if k.yields else WASM_PATIENCE
    with k.repeat_while(idle.value < patience):
        k.work_or_wait(idle)
        # Nothing would wake a worker that left in the middle of a program.
        with k.when(idle.value == patience), k.when(k.load(k.control, native.RUNNING) == 1):
            idle.value = SPINS


def pool_functions(isa: Isa) -> dict[str, Any]:
    return {
        native.RUN: _Pool(isa).build(native.RUN, _run, "launches", "count", "rows", "tail", "unread"),
        native.SERVE: _Pool(isa).build(native.SERVE, _serve),
    }
