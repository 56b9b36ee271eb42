"""qfuse as an execution provider of ONNX Runtime 1.24.4 or later.

session = onnxruntime.InferenceSession("model.onnx", qfuse.provider.session_options())
"""

import threading
from typing import TYPE_CHECKING

from qfuse import _libraries, _native
from qfuse._devices import open_device, split_name
from qfuse._native import Error
from qfuse._session import check_options

if TYPE_CHECKING:
    import onnxruntime

__all__ = ["get_ep_name", "get_ep_names", "get_library_path", "session_options"]

# These rewrite a graph before a provider sees it, and change where it rounds.
_INEXACT_OPTIMIZERS = (
    "WeightBiasQuantization",
    "DoubleQDQPairsRemover",
    "QDQPropagationTransformer",
)

_registering = threading.Lock()


def get_library_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    _libraries.load()
    return _native.__file__


def get_ep_name() -> str:
    """The provider's name, which is the `ep_name` of its devices."""
    return "QfuseExecutionProvider"


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def session_options(
    device: str = "auto", float: str = "f32", threads: int | None = None
) -> "onnxruntime.SessionOptions":
    """New `onnxruntime.SessionOptions` that use the provider, which is registered if need be.

    Args:
        device: `auto`, `cuda`, `cuda:N`, `vulkan`, `vulkan:N`, `intel`, `cpu` or `reference`.
            `auto` is `cuda` if that is available, and otherwise `cpu`.
        float: The type of unquantized activations between kernels: `f32`, `f16` or `bf16`.
        threads: How many threads the `cpu` device and the runtime's own operators use.
    """
    import onnxruntime

    # The runtime would answer a bad option by falling back on its own provider.
    check_options(float, threads)
    device = _best_device() if device == "auto" else device
    open_device(device, threads)

    options = onnxruntime.SessionOptions()
    disabled = ";".join(_INEXACT_OPTIMIZERS)
    options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    # Between its own operators the runtime's threads would spin on the cores that qfuse needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings = {"device": device, "float": float}
    if threads is not None:
        options.intra_op_num_threads = threads
        settings["threads"] = str(threads)
    listed = _listed_devices()
    chosen = listed.get("{}:{}".format(*split_name(device)), listed["cpu"])
    options.add_provider_for_devices([chosen], settings)
    return options


def _best_device() -> str:
    try:
        open_device("cuda")
    except Error:
        return "cpu"
    return "cuda"


def _listed_devices() -> dict[str, "onnxruntime.OrtEpDevice"]:
    """The provider's devices, by their names in qfuse."""
    import onnxruntime

    # The library checks the version of any runtime that can load it.
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        raise Error(f"qfuse needs ONNX Runtime 1.24.4 or later, not {onnxruntime.__version__}")

    def listed() -> dict[str, onnxruntime.OrtEpDevice]:
        own = (each for each in onnxruntime.get_ep_devices() if each.ep_name == get_ep_name())
        return {each.ep_metadata["device"]: each for each in own}

    with _registering:
        if not listed():
            onnxruntime.register_execution_provider_library(get_ep_name(), get_library_path())
        return listed()
