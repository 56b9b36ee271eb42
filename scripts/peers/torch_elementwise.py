"""PyTorch's elementwise operators, eager and under Inductor, and a plain copy of as many bytes."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch._dynamo
import torch._inductor.config
from torch import Tensor
from torch.nn import functional

import elementwise_cases as cases
from method import Entry, Launch, Variant
from operands import DEVICE

Function = Callable[..., Tensor]

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def _gate(activation: Function, rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, dim=-1)
    return activation(first) * second


def _chain(x: Tensor) -> Tensor:
    for _ in range(cases.CHAIN_STEPS):
        x = torch.relu(x * 1.01 + 0.1)
    return x


def _function(op: str) -> Function:
    special: dict[str, Function] = {
        "and": torch.logical_and,
        "or": torch.logical_or,
        "silu_and_mul": partial(_gate, functional.silu),
        "gelu_and_mul": partial(_gate, functional.gelu),
        "gelu_tanh_and_mul": partial(_gate, partial(functional.gelu, approximate="tanh")),
        cases.BIAS_ADD: torch.add,
        cases.CHAIN: _chain,
    }
    return special.get(op) or getattr(torch, op)


def _random(shape: cases.Shape, element: str) -> Tensor:
    """Floats lie between -4 and 4, as those of `qfuse bench` do."""
    if element in FLOATS:
        return torch.empty(shape, dtype=FLOATS[element], device=DEVICE).uniform_(-4, 4)
    dtype = torch.bool if element == "bool" else torch.int32
    return torch.empty(shape, dtype=dtype, device=DEVICE).random_()


def _entry(case: cases.Case, function: Function, prepare: Callable[[Tensor], Tensor]) -> Entry:
    def variant() -> Launch:
        inputs = [prepare(_random(shape, element)) for shape, element in case.inputs]
        # A result that was freed at once would share its memory with the next, and stay in L2.
        held: dict[str, Tensor] = {}
        return lambda: held.update(result=function(*inputs))

    return Entry([variant], case.traffic)


def eager(problem: str) -> Entry:
    case = cases.parse(problem)
    return _entry(case, _function(case.op), lambda tensor: tensor)


@cache
def _compiled(op: str) -> Function:
    # Each op and type recompiles the same lambda, and the workers already fill the cores.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._inductor.config.compile_threads = 1
    function = _function(op)
    compiled: Function = torch.compile(lambda *inputs: function(*inputs), fullgraph=True)
    return compiled


def inductor(problem: str) -> Entry:
    """Only the number of rows is dynamic: Triton needs to know that 16 divides the size."""
    case = cases.parse(problem)

    def with_any_rows(tensor: Tensor) -> Tensor:
        if tensor.dim() == 2:
            if case.row_length != case.columns:
                # Detached, or the view's base would bring its own shape into the guards.
                tensor = tensor.view(-1, case.row_length).detach()
            torch._dynamo.mark_dynamic(tensor, 0)
        return tensor

    return _entry(case, _compiled(case.op), with_any_rows)


def copy(traffic: str) -> Entry:
    """The faster of the driver's copy and a kernel that flips bits, over this many bytes in all."""

    def variant(move: Callable[[Tensor, Tensor], object]) -> Launch:
        source = _random((int(traffic) // 8,), "s32")
        return partial(move, torch.empty_like(source), source)

    variants: list[Variant] = [
        partial(variant, Tensor.copy_),
        partial(variant, lambda result, source: torch.bitwise_not(source, out=result)),
    ]
    return Entry(variants, int(traffic))
