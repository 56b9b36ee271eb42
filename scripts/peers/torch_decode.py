"""One token of a Llama-shaped decoder in fp16, each layer compiled by Inductor.

The peer has less to do than qfuse: no embedding, no last norm, and its rotation is given.
"""

import torch
from torch import Tensor
from torch.nn import functional

import operands
from method import Entry, Launch
from modelling.decoders import SHAPES


def _half(*dims: int) -> Tensor:
    return torch.randn(dims, device=operands.DEVICE, dtype=torch.half)


def inductor(case: str) -> Entry:
    """A case is a decoder's name, and the tokens in its cache."""
    name, cached = case.split()
    shape = SHAPES[name]
    width, size = shape.width, shape.head_size

    def layer(x: Tensor, weights: list[Tensor], row: Tensor) -> Tensor:
        qkv, out, up, down, keys, values, gain, turn = weights
        heads = functional.linear(functional.rms_norm(x, (width,), gain), qkv).view(1, -1, 1, size)
        query, key, value = heads.split((shape.heads, shape.key_heads, shape.key_heads), 1)
        query, key = (each * turn[0] + each.roll(size // 2, -1) * turn[1] for each in (query, key))
        keys[:, :, row], values[:, :, row] = key, value
        mixed = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        x = x + functional.linear(mixed.view(1, width), out)
        gate, lifted = functional.linear(functional.rms_norm(x, (width,), gain), up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * lifted, down)

    torch._dynamo.reset()
    compiled = torch.compile(layer, dynamic=False, options={"coordinate_descent_tuning": True})
    cache = (1, shape.key_heads, int(cached), size)
    products = [(shape.projected, width), (width, width), (2 * shape.hidden, width)]
    dims = [*products, (width, shape.hidden), cache, cache, (width,), (2, size)]
    layers = [[_half(*each) * 0.02 for each in dims] for _ in range(shape.layers)]
    head, row = _half(shape.words, width), torch.tensor([int(cached) - 1], device=operands.DEVICE)

    def variant() -> Launch:
        token = _half(1, width)

        def step() -> Tensor:
            x = token
            for weights in layers:
                x = compiled(x, weights, row)
            return functional.linear(x, head)

        return step

    return Entry([variant])
