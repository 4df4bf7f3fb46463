"""Execution of one function over many tasks: in this process, in a local process pool, or on a Dask cluster."""

import functools
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from nerfstudio_protect.errors import InvalidArgumentError, ProtectError

CLUSTER_TIMEOUT_SECONDS = 10
NO_WORKERS_TIMEOUT_SECONDS = 30
HEALTH_CHECK_INTERVAL_SECONDS = 2
MAX_PENDING_CLUSTER_TASKS = 512
"""Maximum number of tasks that are submitted to a cluster and not yet complete."""
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)
WORKER_DIED_MESSAGE = "the worker process died, most likely out of memory"


@dataclass(frozen=True)
class Workers:
    """Execution backend for tasks: a local process pool or a Dask cluster."""

    processes: int | None = None
    """Number of local processes. The default is one per core, limited by available memory."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers must see the files at the same paths."""

    def __post_init__(self) -> None:
        if self.processes is not None and self.processes < 1:
            raise InvalidArgumentError(f"processes must be at least 1, got {self.processes}")

    def run[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], bytes_per_task: int = 0
    ) -> Iterator[tuple[Task, Result | ProtectError]]:
        """Run `function` on each task. A task whose worker dies may be run again.

        Args:
            function: Picklable function of one task.
            tasks: Picklable tasks, which are consumed lazily.
            bytes_per_task: Estimated peak memory of one task, which limits the default number of processes.

        Returns:
            An iterator over each task with its result or its `ProtectError`, in order of completion.

        Raises:
            ProtectError: The Dask scheduler is unreachable, or has no workers for `NO_WORKERS_TIMEOUT_SECONDS`.
        """
        tasks = iter(tasks)
        if self.scheduler is not None:
            return _run_on_cluster(self.scheduler, _PickledFunction(function), tasks)
        initial_tasks = list(islice(tasks, 2))
        if len(initial_tasks) > 1 and (process_count := self.processes or _get_max_worker_count(bytes_per_task)) > 1:
            return _run_in_processes(process_count, _PickledFunction(function), chain(initial_tasks, tasks))
        return ((task, _run_task(function, task)) for task in chain(initial_tasks, tasks))


class _PickledFunction:
    """A function that is pickled once and unpickled once per worker. Its repr, which Dask logs, contains no key."""

    def __init__(self, function: Callable) -> None:
        self._pickled_function = pickle.dumps(function)

    def __call__(self, task: object) -> object:
        return _run_task(_unpickle_cached(self._pickled_function), task)


_unpickle_cached = functools.lru_cache(maxsize=1)(pickle.loads)


def _run_task[Task, Result](function: Callable[[Task], Result], task: Task) -> Result | ProtectError:
    try:
        return function(task)
    except (ProtectError, OSError) as error:
        # A new instance, because the traceback would keep the task's arrays in memory.
        return (type(error) if isinstance(error, ProtectError) else ProtectError)(str(error))
    except MemoryError:
        return ProtectError("out of memory")


def _get_max_worker_count(bytes_per_task: int) -> int:
    import loky
    import psutil

    return min(loky.cpu_count(), psutil.virtual_memory().available // max(1, bytes_per_task))


def _iter_completed[Task](
    executor: Executor,
    function: _PickledFunction,
    tasks: Iterator[Task],
    max_pending_count: int,
    check_health: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Task, Future]]:
    """Yield completed tasks, with at most `max_pending_count` submitted. Stop submitting if `executor` breaks."""
    pending_tasks: dict[Future, Task] = {}
    while True:
        for task in islice(tasks, max_pending_count - len(pending_tasks)):
            try:
                pending_tasks[executor.submit(function, task)] = task
            except BrokenExecutor as error:
                pending_tasks[failed_future := Future[Any]()], tasks = task, iter(())
                failed_future.set_exception(error)
                break
        if not pending_tasks:
            return
        while not (completed_futures := wait(pending_tasks, HEALTH_CHECK_INTERVAL_SECONDS, FIRST_COMPLETED).done):
            check_health()
        for future in completed_futures:
            yield pending_tasks.pop(future), future


def _run_in_processes[Task](
    process_count: int, function: _PickledFunction, tasks: Iterator[Task]
) -> Iterator[tuple[Task, Any]]:
    """Run `tasks` in a pool. If a worker dies, rerun the interrupted tasks one at a time to isolate the cause."""
    import loky

    for first_task in tasks:
        executor = loky.ProcessPoolExecutor(
            process_count, initializer=_exit_when_parent_exits, initargs=(os.getpid(),), env=SINGLE_THREAD_ENVIRONMENT
        )
        interrupted_tasks = []
        try:
            for task, future in _iter_completed(executor, function, chain([first_task], tasks), 2 * process_count):
                if isinstance(future.exception(), BrokenExecutor):
                    interrupted_tasks.append(task)
                else:
                    yield task, future.result()
        finally:
            executor.shutdown(kill_workers=True)
        for task in interrupted_tasks:
            yield from (
                _run_in_processes(1, function, iter([task]))
                if process_count > 1
                else [(task, ProtectError(WORKER_DIED_MESSAGE))]
            )


def _exit_when_parent_exits(parent_pid: int) -> None:
    import psutil

    def wait_for_parent() -> None:
        psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _run_on_cluster[Task](
    address: str, function: _PickledFunction, tasks: Iterator[Task]
) -> Iterator[tuple[Task, Any]]:
    try:
        import distributed
    except ImportError:
        raise ProtectError('--scheduler requires Dask; install the "cluster" extra of nerfstudio-protect') from None
    try:
        client = distributed.Client(address, timeout=CLUSTER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ProtectError(f"cannot connect to the Dask scheduler at {address}: {error}") from None

    def wait_for_worker() -> None:
        try:
            client.wait_for_workers(1, timeout=NO_WORKERS_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ProtectError(
                f"the Dask scheduler at {address} had no workers for {NO_WORKERS_TIMEOUT_SECONDS} seconds; "
                "start one with `dask worker`"
            ) from None

    with client:
        executor = client.get_executor(pure=False)
        try:
            for task, future in _iter_completed(executor, function, tasks, MAX_PENDING_CLUSTER_TASKS, wait_for_worker):
                has_worker_died = isinstance(future.exception(), distributed.KilledWorker)
                yield task, ProtectError(WORKER_DIED_MESSAGE) if has_worker_died else future.result()
        except ProtectError:
            raise
        except Exception as error:  # Dask propagates network and worker failures with arbitrary exception types.
            raise ProtectError(f"the Dask cluster failed with {error!r}; run the command again to resume") from None
