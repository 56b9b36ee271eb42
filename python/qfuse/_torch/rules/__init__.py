"""Each ATen operator that qfuse takes, in ONNX's operators. Fusing them is left to the fuser.

A rule takes a `Call` and then the operator's own arguments. It returns the result, or a list of
the first results of an operator that has several.
"""

# Importing a module registers its rules.
from qfuse._torch.rules import movement, pointwise, products, quantization, reductions
from qfuse._torch.rules.registry import RULES

__all__ = ["RULES", "movement", "pointwise", "products", "quantization", "reductions"]
