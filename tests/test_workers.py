import os
import socket

import pytest
from distributed import LocalCluster

from nerfstudio_protect import workers
from nerfstudio_protect.errors import ProtectError, UnreadableFileError
from nerfstudio_protect.workers import Workers


def double_or_exit(number):
    if number == 3:
        os._exit(1)
    return 2 * number


def raise_unreadable_file_error(name):
    raise UnreadableFileError(f"cannot read {name}")


def test_task_that_kills_its_worker_is_the_only_failure():
    results = dict(Workers(2).run(double_or_exit, range(8)))
    assert "died" in str(results.pop(3))
    assert results == {number: 2 * number for number in range(8) if number != 3}


def test_task_errors_preserve_their_class():
    ((_, error),) = Workers(1).run(raise_unreadable_file_error, ["a.ply"])
    assert (type(error), str(error)) == (UnreadableFileError, "cannot read a.ply")


def test_scheduler_without_workers_times_out(monkeypatch):
    monkeypatch.setattr(workers, "HEALTH_CHECK_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(workers, "NO_WORKERS_TIMEOUT_SECONDS", 0.3)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        pytest.raises(ProtectError, match="had no workers"),
    ):
        list(Workers(scheduler=cluster.scheduler_address).run(abs, [1]))


def test_unreachable_scheduler_times_out(monkeypatch):
    monkeypatch.setattr(workers, "CLUSTER_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as bound_socket:  # Bound and not listening, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ProtectError, match="cannot connect to the Dask scheduler"):
            list(Workers(scheduler=f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}").run(abs, [1]))
