"""Functions that numba compiles on first use and caches on disk."""

import functools
import logging
from collections.abc import Callable
from typing import cast

import numba
from numba.core import event

logger = logging.getLogger(__name__)


def jit_kernel[Function: Callable](function: Function) -> Function:
    """Compile `function` lazily. The result releases the GIL, and divides by zero as numpy does."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


@functools.cache
def _log_compilation_once() -> None:
    logger.info("Compiling kernels for this CPU, which takes up to a minute. Later runs use the cached result.")


class _CompilationListener(event.Listener):
    def on_start(self, compile_event: event.Event) -> None:
        if compile_event.data["dispatcher"].py_func.__module__.startswith("nerfstudio_protect."):
            _log_compilation_once()

    def on_end(self, compile_event: event.Event) -> None:
        """Required by `event.Listener`."""


event.register("numba:compile", _CompilationListener())
