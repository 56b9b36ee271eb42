from collections.abc import Sequence
from typing import Any, TypeAlias, final

__version__: str
DEVICE_KINDS: list[str]

# The name, type and shape of an input or an output, as far as the model declares them.
_Declaration: TypeAlias = tuple[str, str | None, list[int | str] | None]
# The address and shape of a row-major tensor on the session's device.
_Borrowed: TypeAlias = tuple[int, Sequence[int]]
# The type and shape of a result.
_Description: TypeAlias = tuple[str, list[int]]

class Error(Exception): ...

@final
class Device:
    def __new__(cls, kind: str, ordinal: int, threads: int | None) -> Device: ...
    @property
    def description(self) -> str: ...

@final
class Session:
    def __new__(cls, source: bytes | str, device: Device | None, float: str) -> Session: ...
    @property
    def inputs(self) -> list[_Declaration]: ...
    @property
    def outputs(self) -> list[_Declaration]: ...
    @property
    def device(self) -> str: ...
    def run(
        self, arrays: Sequence[tuple[object, Sequence[int]]]
    ) -> list[tuple[_Description, Any]]: ...
    def describe(self, stream: int | None, inputs: Sequence[_Borrowed]) -> list[_Description]: ...
    def run_on(
        self,
        stream: int | None,
        inputs: Sequence[_Borrowed],
        outputs: Sequence[tuple[int, str, Sequence[int]]],
        wait: bool,
    ) -> None: ...
    def prepare(self, shapes: Sequence[Sequence[int]]) -> None: ...

def read_dlpack(capsule: object) -> tuple[int, bool]: ...
def main(words: Sequence[str]) -> int: ...
