"""Quantization by PyTorch's PT2E flow: a torchao quantizer, then `torch.onnx.export`.

torchao is imported where it is used, so that the other spellings do without it.
"""

from pathlib import Path

import torch

from modelling.network import BATCH, INPUT, OUTPUT, Network


def write_x86(network: Network, path: Path) -> None:
    """The x86 Inductor quantizer's defaults: u8 activations, s8 weights per channel."""
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config()
    _quantize(network, path, x86.X86InductorQuantizer().set_global(config))


def write_xpu(network: Network, path: Path) -> None:
    """The XPU quantizer's defaults: s8 activations, s8 weights per channel."""
    from torchao.quantization.pt2e.quantizer import xpu_inductor_quantizer as xpu

    config = xpu.get_default_xpu_inductor_quantization_config()
    _quantize(network, path, xpu.XPUInductorQuantizer().set_global(config))


def _quantize(network: Network, path: Path, quantizer: object) -> None:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    example = (torch.from_numpy(network.samples),)
    shapes = ({0: torch.export.Dim(BATCH)},)
    with torch.no_grad():
        exported = torch.export.export(network.module, example, dynamic_shapes=shapes)
        observed = prepare_pt2e(exported.module(), quantizer)
        observed(torch.from_numpy(network.calibration))
        torch.onnx.export(
            convert_pt2e(observed),
            example,
            path,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=shapes,
            external_data=True,
            verbose=False,
        )
