"""cuDNN's cudnnConvolutionBiasActivationForward, which has one scale for the whole tensor."""

import ctypes
from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from functools import cache

import torch

import layers
import operands
from method import Entry, Launch

# From cudnn_graph.h and cudnn_ops.h.
NCHW, NHWC = 0, 1  # The 32-channel blocked layout is over 100 times slower on Hopper.
FLOAT, INT8, INT32 = 0, 3, 4
CROSS_CORRELATION = 1
TENSOR_OP_MATH = 1
RELU, IDENTITY = 1, 5
NOT_PROPAGATE_NAN = 0
IMPLICIT_PRECOMP_GEMM = 1

_LIBRARY = ctypes.CDLL("libcudnn.so.9")  # Importing torch has loaded its own copy.


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_LIBRARY, f"cudnn{name}")(*arguments):
        raise RuntimeError(f"cudnn{name} gave status {status}")


def _create(kind: str) -> c_void_p:
    created = c_void_p()
    _call(f"Create{kind}", byref(created))
    return created


@cache
def _handle() -> c_void_p:
    return _create("")


def _tensor(layout: int, element: int, nchw: tuple[int, int, int, int]) -> c_void_p:
    descriptor = _create("TensorDescriptor")
    _call("SetTensor4dDescriptor", descriptor, layout, element, *nchw)
    return descriptor


def _convolution(shape: layers.Shape) -> c_void_p:
    descriptor = _create("ConvolutionDescriptor")
    geometry = (shape.padding, shape.padding, shape.stride, shape.stride, 1, 1)
    _call("SetConvolution2dDescriptor", descriptor, *geometry, CROSS_CORRELATION, INT32)
    _call("SetConvolutionGroupCount", descriptor, shape.groups)
    _call("SetConvolutionMathType", descriptor, TENSOR_OP_MATH)
    return descriptor


def convolution(problem: str) -> Entry:
    layer = layers.parse(problem)
    if layer.result_type != "s8":
        raise ValueError(f"the legacy API has no {layer.result_type} result")
    shape, handle, workspace = layer.shape, _handle(), operands.workspace()
    source, result = _tensor(NHWC, INT8, shape.source), _tensor(NHWC, INT8, shape.result)
    bias = _tensor(NCHW, FLOAT, (1, shape.outputs, 1, 1))
    conv = _convolution(shape)
    weights, activation = _create("FilterDescriptor"), _create("ActivationDescriptor")
    _call("SetFilter4dDescriptor", weights, INT8, NHWC, *shape.weights)
    mode = RELU if layer.relu else IDENTITY
    _call("SetActivationDescriptor", activation, mode, NOT_PROPAGATE_NAN, c_double(0))
    scale, residual_scale = c_float(1e-3), c_float(0.5 if layer.add else 0)

    def variant() -> Launch:
        sizes = (shape.source, shape.weights, shape.result, shape.result)
        _, bias_values = operands.scales_and_bias(shape.outputs)
        tensors = [*map(operands.channels_last, sizes), bias_values]

        def launch() -> None:
            x, w, z, y, b = (c_void_p(tensor.data_ptr()) for tensor in tensors)
            _call("SetStream", handle, c_void_p(torch.cuda.current_stream().cuda_stream))
            _call(
                "ConvolutionBiasActivationForward",
                handle,
                *(byref(scale), source, x, weights, w, conv, IMPLICIT_PRECOMP_GEMM),
                *(c_void_p(workspace.data_ptr()), c_size_t(workspace.numel())),
                *(byref(residual_scale), result, z, bias, b, activation, result, y),
            )

        return launch

    return Entry([variant], layer.traffic)
