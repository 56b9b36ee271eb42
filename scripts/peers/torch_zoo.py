"""The networks of the zoo in fp16, compiled by Inductor with their weights frozen."""

from functools import partial

import torch
import torch._inductor.config
from torch import Tensor

import operands
from method import Entry, Launch
from modelling import zoo

torch.backends.cudnn.benchmark = True


def _on_gpu(tensor: Tensor) -> Tensor:
    tensor = tensor.to(operands.DEVICE, torch.half if tensor.is_floating_point() else None)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def inductor(case: str) -> Entry:
    name, batch = case.split()
    network, _ = zoo.load(name)
    network.to(operands.DEVICE, torch.half, memory_format=torch.channels_last)
    torch._inductor.config.compile_threads = 1  # The workers already fill the cores.
    compiled = torch.compile(network, dynamic=False, options={"freezing": True})

    def variant() -> Launch:
        return partial(compiled, *map(_on_gpu, zoo.member(name).inputs(int(batch)).values()))

    return Entry([variant])
