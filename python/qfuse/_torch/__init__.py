"""The `torch.compile` back end, which PyTorch finds by its entry point.

`nodes` classifies the nodes of an ATen graph, `simplify` undoes roundabout spellings, `rules`
writes each node in ONNX's operators, with `weight_only` for products of floats and quantized
weights, `translate` applies the rules, `partition` cuts out the regions that translate, and
`region` runs one.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from qfuse._torch.partition import replace_regions
from qfuse._torch.simplify import simplify

_log = logging.getLogger("qfuse")

# The version at which each tensor subclass was last given to a compiled graph.
_versions = WeakIdKeyDictionary()


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: object
) -> Callable[..., Any]:
    """Compiles a graph for inference: its results carry no gradients."""
    if settings:
        _log.warning("qfuse ignores these settings of torch.compile: %s", settings)
    to_aten = aot_autograd(fw_compiler=_compile, keep_inference_input_mutations=True)
    with torch.no_grad():
        compiled = to_aten(module, example_inputs)

    wrappers = [at for at, each in enumerate(example_inputs) if is_traceable_wrapper_subclass(each)]

    def run(*inputs: object) -> object:
        for position in wrappers:
            _pass_on_changes(inputs[position])
        with torch.no_grad():
            return compiled(*inputs)

    return run


def _pass_on_changes(wrapper: torch.Tensor) -> None:
    """Counts a change to one of torchao's weights as a change to the plain tensors inside it.

    Regions see only those, and PyTorch counts an in-place operation only on the wrapper.
    """
    if (
        wrapper.is_inference()
        or _versions.setdefault(wrapper, wrapper._version) == wrapper._version
    ):
        return
    _versions[wrapper] = wrapper._version
    torch.autograd.graph.increment_version(_plain_tensors(wrapper))


def _plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [plain for name in names for plain in _plain_tensors(getattr(tensor, name))]


def _compile(module: fx.GraphModule, _example_inputs: Sequence[Any]) -> object:
    # Parameters and buffers arrive as inputs, and only the tracing context tells them from data.
    weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
    simplify(module.graph)
    if left := replace_regions(module, weights):
        causes = [f"{count} x {op} ({reason})" for (op, reason), count in left.items()]
        _log.warning("qfuse leaves to PyTorch: %s", ", ".join(causes))
    return make_boxed_func(module.forward)
