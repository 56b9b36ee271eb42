"""The `torch.compile` back end, which PyTorch finds by its entry point.

`nodes` classifies the nodes of an ATen graph, `rules` writes each in ONNX's operators, `translate`
applies the rules, `partition` cuts out the regions that translate, and `region` runs one.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from qfuse._torch.partition import replace_regions

_log = logging.getLogger("qfuse")


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: object
) -> Callable[..., Any]:
    """Compiles a graph for inference: its results carry no gradients."""
    if settings:
        _log.warning("qfuse ignores these settings of torch.compile: %s", settings)
    to_aten = aot_autograd(fw_compiler=_compile, keep_inference_input_mutations=True)
    with torch.no_grad():
        compiled = to_aten(module, example_inputs)

    def run(*inputs: object) -> object:
        with torch.no_grad():
            return compiled(*inputs)

    return run


def _compile(module: fx.GraphModule, _example_inputs: Sequence[Any]) -> object:
    # Parameters and buffers arrive as inputs, and only the tracing context tells them from data.
    weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
    if left := replace_regions(module, weights):
        causes = [f"{count} x {op} ({reason})" for (op, reason), count in left.items()]
        _log.warning("qfuse leaves to PyTorch: %s", ", ".join(causes))
    return make_boxed_func(module.forward)
