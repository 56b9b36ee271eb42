"""Peers as child processes, so that a crash or a hang inside one costs a single figure."""

import contextlib
import json
import select
import subprocess
from collections.abc import Sequence


class NoFigureError(Exception):
    """The peer refused the case, crashed or ran out of time."""


class Server:
    """A process that prints a line when it is ready, then answers each line with one of JSON.

    It starts at once, so that many can compile side by side. One that has died starts again at the
    next request, without its `ahead` arguments, since one of those may be what killed it.
    """

    def __init__(self, command: Sequence[str], timeout: float, ahead: Sequence[str] = ()) -> None:
        self._command = command
        self._timeout = timeout
        self._process = self._start(ahead)

    def wait_until_ready(self) -> None:
        with contextlib.suppress(NoFigureError):  # The next request starts it again.
            self._read_line()

    def time(self, request: str) -> float:
        if self._process.poll() is not None:
            self._process = self._start(())
            self._read_line()
        print(request, file=self._process.stdin, flush=True)
        reply = json.loads(self._read_line())
        if "refused" in reply:
            raise NoFigureError(reply["refused"])
        return float(reply["us"])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _start(self, ahead: Sequence[str]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self._command, *ahead], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def _read_line(self) -> str:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], self._timeout)[0]:
            self.close()
            raise NoFigureError(f"no answer in {self._timeout:g} s")
        line: str = self._process.stdout.readline()
        if not line:
            raise NoFigureError(f"ended with status {self._process.wait()}")
        return line
