"""One-line errors in nerfstudio's commands.

Upstream: the entry points, such as scripts/train.py:258, catch no exception, so invalid input ends in a traceback.
"""

import sys
import traceback
from types import TracebackType

from nerfstudio_protect.errors import ProtectError, escape_control_characters


def install_exception_hook() -> None:
    """Print an uncaught `ProtectError`, or an `OSError` from this package, as one line if a nerfstudio script ran it.

    The hook only changes what Python prints before it exits with status 1. It never affects a caught exception.
    """
    previous_hook = sys.excepthook

    def print_exception(error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        module_names = [getattr(frame.f_globals.get("__spec__"), "name", "") for frame, _ in traceback.walk_tb(trace)]
        is_command = any(name.startswith("nerfstudio.scripts.") for name in module_names)
        is_from_plugin = any(name.startswith("nerfstudio_protect.") for name in module_names)
        if is_command and is_from_plugin and isinstance(error, ProtectError | OSError):
            print(f"nerfstudio-protect: {escape_control_characters(str(error))}", file=sys.stderr)
        else:
            previous_hook(error_type, error, trace)

    sys.excepthook = print_exception
