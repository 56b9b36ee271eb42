"""Fast, exact int8 inference on CPUs and GPUs.

session = qfuse.InferenceSession("model.onnx")
outputs = session.run(None, {"input": x})
"""

from qfuse._devices import DeviceInfo, devices
from qfuse._native import Error, __version__
from qfuse._operators import LayerOptions, qconv2d, qlinear
from qfuse._reports import Report
from qfuse._session import InferenceSession, KvCache, NodeArg

__all__ = [
    "DeviceInfo",
    "Error",
    "InferenceSession",
    "KvCache",
    "LayerOptions",
    "NodeArg",
    "Report",
    "__version__",
    "devices",
    "qconv2d",
    "qlinear",
]
