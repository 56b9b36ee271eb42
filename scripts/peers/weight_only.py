"""The peers of the weight_only suite: 16-bit activations times weights of 4 or 8 bits."""

from functools import partial

import torch
from torch import Tensor

import operands
import operators
from method import Entry, Launch

# The most tiles along K that tinygemm packs together, which is torchao's default.
INNER_K_TILES = 8


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=operands.DEVICE, dtype=dtype)


def humming(problem: str) -> Entry:
    """The kernel that Humming chooses, with and without programmatic dependent launch."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    operator = operators.parse(problem)
    (rows, depth), (_, columns), _ = operator.shapes
    blocks = {"group_size": operator.block} if operator.block else {}

    def variant(use_pdl: bool) -> Launch:
        layer = HummingLayer(
            shape_n=columns,
            shape_k=depth,
            weight_config={"dtype": f"int{operator.weight_bits}", **blocks},
            torch_dtype=torch.half,
        ).to(operands.DEVICE)
        layer.load_from_unquantized(_random(torch.half, columns, depth))
        layer.transform()
        # Left to itself, it compiles the kernels for every other number of rows too.
        table = get_heuristics_config(layer.humming_config)
        chosen = next(config for above, most, config in table if above < rows <= most)
        return partial(
            layer,
            _random(torch.half, rows, depth),
            outputs=_random(torch.half, rows, columns),
            tuning_config=chosen | {"use_pdl": use_pdl},
        )

    return Entry([partial(variant, False), partial(variant, True)], operator.packed_traffic)


def tinygemm(problem: str) -> Entry:
    """PyTorch's own 4-bit kernel. It takes only bf16."""
    operator = operators.parse(problem)
    (rows, depth), (_, columns), _ = operator.shapes

    def variant() -> Launch:
        pairs = torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device=operands.DEVICE)
        return partial(
            torch._weight_int4pack_mm,
            _random(torch.bfloat16, rows, depth),
            torch._convert_weight_to_int4pack(pairs, INNER_K_TILES),
            operator.block,
            _random(torch.bfloat16, depth // operator.block, columns, 2),
        )

    return Entry([variant], operator.packed_traffic)
