"""Thread parallelism for NumPy code that multiplies many small matrices."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool with one thread per core. BLAS uses one thread meanwhile, which is faster for small matrices."""
    with _get_controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(os.cpu_count()) as pool:
        yield pool
