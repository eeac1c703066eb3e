"""Records a program as a Relax function of kernel calls, and lowers it to a flat list of launches."""

from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from kilnlm import plan
from kilnlm_compile.kernels.builder import Template


@dataclass(frozen=True)
class Kernel:
    """A template, and what else a target needs to know to build it."""

    template: Template
    bindings: tuple[str, ...]
    first_row: int = 0


@dataclass
class Resources:
    """The buffers, kernels and choices that all of a plan's programs share."""

    buffers: dict[str, plan.Buffer] = field(default_factory=dict)
    kernels: dict[Kernel, str] = field(default_factory=dict)
    choices: dict[str, plan.Choice] = field(default_factory=dict)
    choice_names: dict[object, str] = field(default_factory=dict)

    def reserve(self, name: str, size: int, tensors: list[str] | None = None) -> None:
        buffer = self.buffers.setdefault(name, {"bytes": 0, "tensors": tensors or []})
        buffer["bytes"] = max(buffer["bytes"], -(-size // 16) * 16)

    def name(self, kernel: Kernel) -> str:
        return self.kernels.setdefault(kernel, f"{kernel.template.name}_{len(self.kernels)}")

    def launch(self, kernel: Kernel, first_row: int, buffers: list[str]) -> plan.Launch:
        groups, rows = kernel.template.grid
        launch = plan.Launch(kernel=self.name(kernel), buffers=buffers, groups=groups, rows_per_group=rows)
        # Unless it is built into the kernel.
        if first_row != kernel.first_row:
            launch["first_row"] = first_row
        return launch


Tensor = Any
"""A Relax variable: 32-bit words, with no shape beyond their count."""


class Graph:
    """Buffers that outlive the program are the function's parameters. TVM plans the memory of all the others."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._parameters: dict[str, Tensor] = {}
        self._bindings: list[Any] = []
        self._launches: list[plan.Launch] = []
        self.tail: int | None = None

    def persistent(self, name: str, words: int, tensors: list[str] | None = None) -> Tensor:
        self.resources.reserve(name, 4 * words, tensors)
        if name not in self._parameters:
            self._parameters[name] = relax.Var(name, _words(words))
        return self._parameters[name]

    def temporary(self, words: int) -> Tensor:
        return self._bind(relax.op.builtin.alloc_tensor(relax.ShapeExpr([words]), "float32", 0), _words(words))

    def launch(self, kernel: Kernel, first_row: int, buffers: dict[str, Tensor]) -> plan.Launch:
        """The launch gets its buffers' names when the graph is lowered."""
        launch = self.resources.launch(kernel, first_row, [])
        self._launches.append(launch)
        arguments = [buffers[binding] for binding in kernel.bindings]
        self._bind(relax.Call(relax.ExternFunc(launch["kernel"]), arguments, ty_args=[_NOTHING]), _NOTHING)
        return launch

    def begin_tail(self) -> None:
        self.tail = len(self._launches)

    def lower(self) -> list[plan.Launch]:
        body = relax.SeqExpr([relax.BindingBlock(self._bindings)], relax.Tuple([]))
        function = relax.Function(list(self._parameters.values()), body, _NOTHING, is_pure=False)
        passes = [relax.transform.Normalize(), relax.transform.StaticPlanBlockMemory()]
        module = tvm.transform.Sequential(passes)(tvm.IRModule({"program": function}))
        self._name_buffers(module["program"])
        return self._launches

    def _name_buffers(self, function: Any) -> None:
        names = {variable: variable.name for variable in function.params}
        launches, storages = iter(self._launches), 0
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            call = binding.value
            if isinstance(call.op, relax.ExternFunc):
                next(launches)["buffers"] = [names[buffer] for buffer in call.args]
            elif call.op.name == "relax.memory.alloc_storage":
                # Programs never overlap, so they all draw on the same numbered buffers.
                names[binding.var] = f"temporary.{storages}"
                self.resources.reserve(names[binding.var], int(call.args[0][0]))
                storages += 1
            else:
                assert call.op.name == "relax.memory.alloc_tensor"
                names[binding.var] = names[call.args[0]]

    def _bind(self, call: Any, ty: Any) -> Tensor:
        variable = relax.Var(f"v{len(self._bindings)}", ty)
        self._bindings.append(relax.VarBinding(variable, call))
        return variable


def _words(count: int) -> Any:
    return relax.TensorType([count], "float32")


_NOTHING = relax.TupleType([])
