"""`InferenceSession`: an ONNX model on a device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qfuse import _libraries, _native, _tensors
from qfuse._devices import open_device, split_name
from qfuse._native import Error
from qfuse._reports import Report, run_command
from qfuse._types import BFLOAT16, TYPES, as_array

Feed = Mapping[str, Any]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output as the model declares it, in ONNX Runtime's terms.

    Each axis of `shape` is a length, a name, or None if it is open and has no name.
    `type` is as in `tensor(float)`, or None for an output whose type is not declared.
    """

    name: str
    shape: list[int | str | None]
    type: str | None


def check_options(float: str, threads: int | None) -> None:
    if float not in ("f32", "f16", "bf16"):
        raise Error(f"float is {float!r}; it must be f32, f16 or bf16")
    if threads is not None and threads < 1:
        raise Error(f"threads is {threads}; it must be at least 1")


class KvCache:
    """The keys and values of the tokens that a decoder has seen, which stay on the device.

    `InferenceSession.kv_cache` makes one. Its `len` is the tokens that it holds for each sequence.
    """

    def __init__(self, session: _native.Session, batch: int, capacity: int) -> None:
        self._session, self._native = session, session.kv_cache(batch, capacity)

    def __len__(self) -> int:
        return self._native.length()

    def clear(self) -> None:
        """Forgets every token, and keeps the memory."""
        self._native.clear()


class InferenceSession:
    """An ONNX model on a device, which runs on inputs of any shape.

    Threads can share a session. It pickles as its arguments, so a worker process opens its own.

    Args:
        model: The path of an `.onnx` file, or its bytes.
        device: `auto`, `cuda`, `cuda:N`, `intel`, `vulkan`, `vulkan:N`, `cpu` or `reference`.
        float: The type of unquantized activations between kernels: `f32`, `f16` or `bf16`.
        threads: How many threads the `cpu` device uses. The default is OpenMP's.
        providers: ONNX Runtime's list of providers. Under `auto`, a list that names only
            `CPUExecutionProvider` selects `cpu`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        device: str = "auto",
        float: str = "f32",
        threads: int | None = None,
        *,
        providers: Sequence[object] | None = None,
    ) -> None:
        check_options(float, threads)
        if device == "auto" and list(providers or []) == ["CPUExecutionProvider"]:
            device = "cpu"
        is_in_memory = isinstance(model, bytes | bytearray | memoryview)
        self._model = bytes(model) if is_in_memory else str(Path(model).absolute())  # type: ignore[arg-type]
        self._device, self._float, self._threads = str(device), float, threads
        self._native = self._open()
        self._replaced: list[_native.Session] = []
        self._input_types = {
            name: TYPES[str(dtype)].numpy for name, dtype, _ in self._native.inputs
        }
        self._output_positions = {port[0]: at for at, port in enumerate(self._native.outputs)}
        kind, ordinal = split_name(self.device)
        # Where a tensor must be for the session to read it in place.
        self._memory = "cpu" if kind in _tensors.HOST_DEVICES else f"{kind}:{ordinal}"

    def _open(self) -> _native.Session:
        _libraries.load()
        device = self._device
        if device == "auto":
            session = _native.Session(self._model, None, self._float)
            if session.device != "cpu" or self._threads is None:
                return session
            device = "cpu"
        return _native.Session(self._model, open_device(device, self._threads), self._float)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._model, self._device, self._float, self._threads)

    def __repr__(self) -> str:
        model = repr(self._model) if isinstance(self._model, str) else f"<{len(self._model)} bytes>"
        return f"InferenceSession({model}, device={self.device!r}, float={self._float!r})"

    @property
    def device(self) -> str:
        """Where it runs, such as `cpu` or `cuda`."""
        return self._native.device if self._device == "auto" else self._device

    def get_inputs(self) -> list[NodeArg]:
        """The inputs, each of which a run must be given."""
        return [_node_arg(*port) for port in self._native.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run(None, ...)` returns them."""
        return [_node_arg(*port) for port in self._native.outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Feed) -> list[Any]:
        """Runs the model, without holding the GIL, and returns the named outputs or all of them.

        NumPy arrays give NumPy arrays. DLPack tensors, such as PyTorch's, give tensors of their own
        library on their own device. On a GPU the run is then queued on that library's current
        stream, and this returns without waiting for it.
        """
        # A small model runs in microseconds, so this path makes as few calls as it can.
        positions = [self._output_position(name) for name in output_names] if output_names else None
        if input_feed.keys() != self._input_types.keys():
            raise self._wrong_names(input_feed)
        library = _tensors.library_of(input_feed.values())
        if library is None:
            outputs = self._run_arrays(input_feed)
        elif library.device == self._memory:
            outputs = library.run(self._native, self._input_types, input_feed)
        elif library.device == "cpu":
            arrays = {name: library.to_numpy(value) for name, value in input_feed.items()}
            outputs = [library.from_numpy(array) for array in self._run_arrays(arrays)]
        else:
            raise Error(f"the inputs are on {library.device}, but the session is on {self.device}")
        return [outputs[at] for at in positions] if positions else outputs

    def kv_cache(self, batch: int, capacity: int) -> KvCache:
        """An empty cache of `past_key_values.*`, for sequences of up to `capacity` tokens."""
        if min(capacity, batch) < 1:
            raise Error("a cache needs room for at least one token of one sequence")
        return KvCache(self._native, batch, capacity)

    def run_cached(self, cache: KvCache, input_feed: Feed) -> list[Any]:
        """Runs on NumPy arrays, with the past taken from `cache` and the present left there.

        `input_feed` holds the model's other inputs, and the result is its other outputs. After an
        error, such as that of a full cache, the cache holds what it held before.
        """
        if cache._session not in (self._native, *self._replaced):
            raise Error("the cache belongs to another session")
        if not input_feed.keys() <= self._input_types.keys():
            raise self._wrong_names(input_feed)
        arrays = {name: self._buffer(name, value) for name, value in input_feed.items()}
        return _arrays(cache._session.run_cached(cache._native, arrays))

    def prepare(self, input_feed: Feed) -> None:
        """Compiles the fastest kernels for inputs of these shapes now, not once they have recurred.

        Call it before timing a shape, or capturing it in a CUDA graph.
        """
        self._native.prepare([np.shape(value) for value in self._in_order(input_feed)])

    def explain(
        self, inputs: Feed | None = None, *, dims: Mapping[str, int] | None = None
    ) -> Report:
        """The kernels, and each fusion that was declined with its reason.

        Like `verify`, `bench` and `tune`, it works on `inputs`, or else on random inputs whose
        named dimensions have the lengths in `dims`, or 1.
        """
        return self._report(["explain"], inputs, dims)

    def verify(
        self, inputs: Feed | None = None, *, dims: Mapping[str, int] | None = None
    ) -> Report:
        """Checks each kernel against the nodes that it replaced. The verdict is `report["ok"]`."""
        return self._report(["verify"], inputs, dims)

    def bench(self, inputs: Feed | None = None, *, dims: Mapping[str, int] | None = None) -> Report:
        """Times each kernel, and the whole model fused and unfused."""
        return self._report(["bench"], inputs, dims)

    def tune(
        self,
        inputs: Feed | None = None,
        *,
        dims: Mapping[str, int] | None = None,
        budget: float = 60,
    ) -> Report:
        """Measures kernels for about `budget` seconds, and keeps the fastest. Ctrl-C stops it."""
        report = self._report(["tune", f"--budget={budget}"], inputs, dims)
        # Shapes that have already run would otherwise keep their untuned kernels. The old session
        # stays alive, because a CUDA graph that the caller captured may launch its kernels.
        self._replaced.append(self._native)
        self._native = self._open()
        return report

    def _report(
        self, words: list[str], feed: Feed | None, dims: Mapping[str, int] | None
    ) -> Report:
        words = [*words, f"--float={self._float}"]
        words += [f"--dim={name}={length}" for name, length in (dims or {}).items()]
        inputs = None
        if feed is not None:
            values = self._in_order(feed)
            if library := _tensors.library_of(values):
                values = [library.to_numpy(value) for value in values]
            ports = zip(self._input_types.items(), values, strict=True)
            inputs = {name: as_array(name, value, dtype) for (name, dtype), value in ports}
        return run_command(words, self._model, inputs, self.device, self._threads)

    def _run_arrays(self, feed: Feed) -> list[Any]:
        inputs = [self._buffer(name, feed[name]) for name in self._input_types]
        return _arrays(self._native.run(inputs))

    def _buffer(self, name: str, value: ArrayLike) -> tuple[object, Sequence[int]]:
        dtype = self._input_types[name]
        array = as_array(name, value, dtype)
        # The buffer protocol has no code for bfloat16, and gives no shape for a scalar.
        flat = array.ravel()
        return flat.view(np.uint8) if dtype is BFLOAT16 else flat, array.shape

    def _in_order(self, feed: Feed) -> list[Any]:
        if feed.keys() != self._input_types.keys():
            raise self._wrong_names(feed)
        return [feed[name] for name in self._input_types]

    def _wrong_names(self, feed: Feed) -> Error:
        expected = list(self._input_types)
        faults = [f"there is no input {name!r}" for name in feed if name not in expected]
        faults += [f"the input {name!r} is missing" for name in expected if name not in feed]
        return Error(f"{faults[0]}; the model expects {expected}")

    def _output_position(self, name: str) -> int:
        if name not in self._output_positions:
            raise Error(
                f"there is no output {name!r}; the model has {list(self._output_positions)}"
            )
        return self._output_positions[name]


def _arrays(results: list[tuple[tuple[str, list[int]], Any]]) -> list[Any]:
    return [np.ndarray(shape, TYPES[name].numpy, buffer) for (name, shape), buffer in results]


def _node_arg(name: str, dtype: str | None, dims: list[int | str] | None) -> NodeArg:
    # The importer names an anonymous axis after its tensor and its position.
    shape = [None if dim == f"{name}.{axis}" else dim for axis, dim in enumerate(dims or [])]
    return NodeArg(name, shape, dtype and f"tensor({TYPES[dtype].onnx_name})")
