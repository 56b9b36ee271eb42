"""A fused int8 linear layer on PyTorch's own tensors and stream, compared with PyTorch's result.

    python examples/pytorch/client.py PREFIX/lib/libqfuse.so [--device cpu]

On CUDA it also runs inside a graph that PyTorch captures.
"""

import argparse
from ctypes import byref, c_size_t, c_void_p, pointer

import libqfuse
import torch
from torch.utils.dlpack import to_dlpack

ROWS, DEPTH, COLUMNS = 256, 1024, 512


class Linear:
    """gelu(x @ weights.T * scales + bias) + residual in bf16, with a scale for each row of x."""

    def __init__(
        self,
        library: libqfuse.Library,
        weights: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor,
        example: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    ) -> None:
        """Constants are on the host. `example` has the shapes and the device of each call."""
        x, row_scales, residual = example
        options = libqfuse.DeviceOptions(kind=libqfuse.CPU, threads=torch.get_num_threads())
        if x.is_cuda:
            options = libqfuse.DeviceOptions(kind=libqfuse.CUDA, ordinal=x.device.index)
        self.library, self.device = library, library.create("device_create", byref(options))

        def operand(
            tensor: torch.Tensor,
            scales: libqfuse.Operand | None = None,
            *,
            is_constant: bool = False,
        ) -> libqfuse.Operand:
            return libqfuse.Operand(
                tensor=library.tensor(None if is_constant else self.device, to_dlpack(tensor)),
                is_constant=is_constant,
                quantization=scales and pointer(libqfuse.Quantization(scales=pointer(scales))),
            )

        operation = libqfuse.Operation(
            op=libqfuse.LINEAR,
            operands=(libqfuse.Operand * 3)(
                operand(x, operand(row_scales)),
                operand(weights.T, operand(scales[None], is_constant=True), is_constant=True),
                operand(bias, is_constant=True),
            ),
            operand_count=3,
            post_ops=b"gelu+add",
            arguments=pointer(operand(residual)),
            argument_count=1,
            result=pointer(operand(residual)),
        )
        self.program = library.create("program_from_operation", self.device, byref(operation), None)
        self.info = libqfuse.ProgramInfo()
        library.call("program_describe", self.program, byref(self.info))

    def __call__(
        self, x: torch.Tensor, row_scales: torch.Tensor, residual: torch.Tensor
    ) -> torch.Tensor:
        """Queues one kernel on PyTorch's current stream, in memory from PyTorch's allocator."""
        library, result = self.library, torch.empty_like(residual)
        workspace = x.new_empty(self.info.workspace_bytes)
        *inputs, output = (
            library.tensor(self.device, to_dlpack(tensor))
            for tensor in (x, row_scales, residual, result)
        )
        if x.is_cuda:
            current = c_void_p(torch.cuda.current_stream(x.device).cuda_stream)
            stream = library.create("stream_borrow_cuda", self.device, current)
        else:
            stream = library.create("stream_create", self.device)
        try:
            library.call(
                "program_run",
                *(self.program, stream),
                *((libqfuse.Tensor * 3)(*inputs), c_size_t(3)),
                *(byref(output), c_size_t(1)),
                *(c_void_p(workspace.data_ptr()), c_size_t(workspace.numel())),
            )
        finally:
            library.destroy(stream=stream)
        return result


def random_inputs(device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return (
        torch.randint(-128, 128, (ROWS, DEPTH), dtype=torch.int8, device=device),
        torch.rand(ROWS, 1, device=device) / 64,
        torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device=device),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libqfuse.so")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    weights = torch.randint(-128, 128, (COLUMNS, DEPTH), dtype=torch.int8)
    scales, bias = torch.rand(COLUMNS) / 512, torch.randn(COLUMNS)
    library, inputs = libqfuse.Library(arguments.library), random_inputs(arguments.device)
    linear = Linear(library, weights, scales, bias, inputs)
    print(linear.info.steps.decode(), end="")

    def check(how: str, result: torch.Tensor) -> None:
        x, row_scales, residual = (tensor.cpu().double() for tensor in inputs)
        real = x @ weights.double().T * row_scales * scales + bias
        expected = torch.nn.functional.gelu(real) + residual
        # One rounding to bf16, after a few in f32.
        torch.testing.assert_close(result.cpu().double(), expected, rtol=2**-8, atol=1e-5)
        print(f"{how}: agrees with PyTorch")

    check("a call", linear(*inputs))
    if inputs[0].is_cuda:
        with torch.cuda.device(inputs[0].device), torch.cuda.stream(torch.cuda.Stream()):
            inputs = random_inputs(arguments.device)
            check("on a side stream", linear(*inputs))

            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                result = linear(*inputs)
            for captured, fresh in zip(inputs, random_inputs(arguments.device), strict=True):
                captured.copy_(fresh)
            graph.replay()
            check("replayed in a CUDA graph", result)
    library.destroy(device=linear.device, program=linear.program)


if __name__ == "__main__":
    main()
