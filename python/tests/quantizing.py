"""torchao's PT2E flow, in one call."""

import torch
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.quantization.pt2e.quantizer import xpu_inductor_quantizer as xpu


def pt2e(model, inputs, quantizer="x86", shapes=None, **options):
    """Calibrates on the processor, where that is quickest, and moves to the inputs' device."""
    device, inputs = inputs[0].device, tuple(each.cpu() for each in inputs)
    if quantizer == "x86":
        config = x86.get_default_x86_inductor_quantization_config(**options)
        annotator = x86.X86InductorQuantizer().set_global(config)
    else:
        config = xpu.get_default_xpu_inductor_quantization_config()
        annotator = xpu.XPUInductorQuantizer().set_global(config)
    is_qat = options.get("is_qat", False)
    # The quantizers find layers by metadata that only a strict export records.
    exported = torch.export.export(model.train(is_qat), inputs, dynamic_shapes=shapes, strict=True)
    observed = (prepare_qat_pt2e if is_qat else prepare_pt2e)(exported.module(), annotator)
    with torch.no_grad():
        observed(*inputs)
    converted = move_exported_model_to_eval(convert_pt2e(observed)).to(device)
    for node in converted.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    converted.recompile()
    return converted
