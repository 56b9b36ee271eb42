"""The `qfuse` command."""

import signal
import sys

from qfuse import _libraries, _native


def main() -> int:
    # Python's own handler would not run until the native call had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _libraries.load()
    return _native.main(["qfuse", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
