"""cuDNN's graph API (nvidia-cudnn-frontend 1.18), at the best of its heuristic's first plans.

The residual is added unscaled, because cuDNN 9.19 refuses or crashes on a scaled one.
"""

from functools import cache, partial

import torch  # isort: skip  # It loads the cuDNN library, so it goes first.
import cudnn

import layers
import operands
from method import Entry, Launch

MOST_PLANS = 4
TYPES = {"s8": cudnn.data_type.INT8, "bf16": cudnn.data_type.BFLOAT16}


@cache
def _handle() -> object:
    return cudnn.create_handle()


class _Graph:
    """A layer's graph, with its plans listed but not yet built."""

    def __init__(self, layer: layers.Layer) -> None:
        self.layer = layer
        shape, f32, s32 = layer.shape, cudnn.data_type.FLOAT, cudnn.data_type.INT32
        self.graph = graph = cudnn.pygraph(
            handle=_handle(), intermediate_data_type=f32, compute_data_type=f32
        )

        def channels_last(nchw: tuple[int, int, int, int], element: object) -> object:
            _, c, h, w = nchw
            return graph.tensor(dim=list(nchw), stride=[h * w * c, 1, w * c, c], data_type=element)

        self.source = channels_last(shape.source, TYPES["s8"])
        self.weights = channels_last(shape.weights, TYPES["s8"])
        self.scales = channels_last((1, shape.outputs, 1, 1), f32)
        self.bias = channels_last((1, shape.outputs, 1, 1), f32)
        sums = graph.conv_fprop(
            self.source,
            self.weights,
            padding=[shape.padding] * 2,
            stride=[shape.stride] * 2,
            dilation=[1, 1],
            compute_data_type=s32,
        )
        sums.set_data_type(s32)
        y = graph.mul(sums, self.scales)
        if layer.add:
            self.residual = channels_last(shape.result, TYPES[layer.result_type])
            y = graph.add(y, self.residual)
        y = graph.bias(y, self.bias)
        self.result = graph.relu(y) if layer.relu else y
        self.result.set_output(True).set_data_type(TYPES[layer.result_type])
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A])
        graph.check_support()
        self.built: set[int] = set()

    def variant(self, plan: int) -> Launch:
        if plan not in self.built:
            self.graph.build_plan_at_index(plan)
            self.built.add(plan)
        shape, result_type = self.layer.shape, self.layer.result_type
        workspace = operands.workspace()
        scales, bias = operands.scales_and_bias(shape.outputs)
        tensors = {
            self.source: operands.channels_last(shape.source),
            self.weights: operands.channels_last(shape.weights),
            self.scales: scales,
            self.bias: bias,
            self.result: operands.channels_last(shape.result, result_type),
        }
        if self.layer.add:
            tensors[self.residual] = operands.channels_last(shape.result, result_type)

        def launch() -> None:
            cudnn.set_stream(_handle(), torch.cuda.current_stream().cuda_stream)
            self.graph.execute_plan_at_index(tensors, workspace, plan, handle=_handle())

        return launch


def convolution(problem: str) -> Entry:
    layer = layers.parse(problem)
    fused = _Graph(layer)
    plans = range(min(MOST_PLANS, fused.graph.get_execution_plan_count()))
    return Entry([partial(fused.variant, plan) for plan in plans], layer.traffic)
