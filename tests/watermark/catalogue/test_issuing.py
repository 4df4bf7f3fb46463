"""`embed` for directories and buyer lists: resuming, concurrency and clusters."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.watermark.catalogue.issuing import issue, plan_orders
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from nerfstudio_protect.watermark.schemes import confirm_mark
from nerfstudio_protect.workers import Workers
from tests.watermark.ledger.helpers import CLI_COMMAND
from tests.watermark.scenes import generate_splats

BUYERS = ["ACME, order 1042", "Zoë; 5\u2033 prints"]
EMBED_ARGUMENTS = ("embed", "assets", "-o", "sold", "--key", "studio.key", "--workers", "1")
EMBED_LIST_ARGUMENTS = (*EMBED_ARGUMENTS, "--buyers", "buyers.csv")
TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def assets(key_workspace):
    Path("assets/statues").mkdir(parents=True)
    write_splats(generate_splats(2000, seed=1), "assets/bust.compressed.ply")
    write_splats(generate_splats(2000, seed=2), "assets/statues/angel.spz")
    write_buyer_list(BUYERS)


def write_buyer_list(buyers):
    Path("buyers.csv").write_text("\n".join(["buyer", *buyers]), encoding="utf8")


def read_files(directory="sold"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_issued_once(key, copy_count, directory="sold"):
    """Each file has exactly one entry, and contains the mark of that entry's buyer."""
    paths = {compute_sha256([path]): path for path in read_files(directory)}
    entries = Ledger(key).entries()
    assert sorted(entry.output_sha256 for entry in entries) == sorted(paths)
    assert len(read_files(directory)) == copy_count
    assert not list(Path(directory).rglob(".*"))
    for entry in entries:
        path = paths[entry.output_sha256]
        assert entry.output == str(Path("sold", path.relative_to(directory)).absolute()) or directory != "sold"
        confirm_mark(read_splats(path), key, key.derive_payload(entry.message), str(path))


def test_each_buyer_gets_a_directory_and_a_second_run_changes_nothing(key_workspace, run_cli):
    assert run_cli(*EMBED_LIST_ARGUMENTS, "--workers", 2)[0] == 0
    assert_issued_once(key_workspace, 4)
    assert len(list(Path("sold").glob("ACME-order-1042-*/statues/angel.spz"))) == 1
    assert run_cli(*EMBED_LIST_ARGUMENTS)[1] == "Copies written and verified: 0. Already issued: 4. Failed: 0.\n"
    min(Path("sold").rglob("*.spz")).unlink()
    assert "verified: 1." in run_cli(*EMBED_LIST_ARGUMENTS)[1]
    assert_issued_once(key_workspace, 4)


def test_unreadable_source_does_not_stop_the_others(key_workspace, run_cli):
    Path("assets/broken.ply").write_bytes(b"ply\n")
    exit_status, _, stderr = run_cli(*EMBED_ARGUMENTS, "--message", "../../x", "--format", "ply")
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert "broken.ply" in stderr
    assert Path("sold/bust.ply").exists()
    assert_issued_once(key_workspace, 2)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("embed assets -o assets/sold --message a", "is inside"),
        ("embed assets -o scene.ply --message a", "require an output directory"),
        ("embed missing.ply -o sold --buyers buyers.csv", "no splat file"),
        ("embed assets -o sold --buyers missing.csv", "missing.csv"),
        ("embed assets -o sold --message a --format sog", "both be named"),
        ("embed assets -o sold --message a --workers 0", "at least"),
        ("embed assets -o sold --message a --column buyer", "requires --buyers"),
        ("embed scene.ply -o sold.ply --message a --format sog", "require a directory or --buyers"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_issue_nothing(command, cause, key_workspace, run_cli):
    write_splats(generate_splats(500), "assets/BUST.splat")
    exit_status, stdout, stderr = run_cli(*command.split(), "--key", "studio.key")
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert not Path("sold").exists()
    assert not Ledger(key_workspace).entries()


def test_orders_planned_for_another_payload_length_are_rejected(key_workspace):
    with pytest.raises(InvalidArgumentError, match="bits=64"):
        next(issue(plan_orders("assets", "sold", key_workspace, BUYERS, bits=16), key_workspace))


@pytest.mark.parametrize("case", ["unrelated file", "edited copy", "copy of an earlier original"])
def test_existing_file_is_replaced_only_with_overwrite(case, run_cli):
    path = Path("sold/statues/angel.spz")
    path.parent.mkdir(parents=True)
    if case != "unrelated file":
        run_cli(*EMBED_ARGUMENTS, "--message", "a")
        Path("sold/bust.compressed.ply").unlink()
    if case == "copy of an earlier original":
        write_splats(generate_splats(2000, seed=3), "assets/statues/angel.spz")
    else:
        path.write_text("the user's data")
    files_before = read_files()
    exit_status, _, stderr = run_cli(*EMBED_ARGUMENTS, "--message", "a")
    assert (exit_status, read_files()) == (2, files_before)
    assert "--overwrite" in stderr
    assert run_cli(*EMBED_ARGUMENTS, "--message", "a", "--overwrite")[0] == 0
    assert path.read_bytes() != files_before[path]


def test_copy_never_replaces_another_source(run_cli):
    Path("assets/assets").mkdir()
    write_splats(generate_splats(2000, seed=3), "assets/assets/bust.compressed.ply")
    files_before = read_files("assets")
    assert "it is an input" in run_cli(*EMBED_ARGUMENTS, "-o", ".", "--message", "a", "--overwrite")[2]
    assert read_files("assets") == files_before


@pytest.mark.parametrize("first_buyer", [("--message", BUYERS[0]), ("--buyers", "buyers.csv")])
@pytest.mark.parametrize("options", [(), ("--overwrite",), ("--format", "ply")])
def test_directory_with_another_buyers_copies_is_rejected(first_buyer, options, key_workspace, run_cli):
    run_cli(*EMBED_ARGUMENTS, *first_buyer)
    Path("assets/statues/angel.spz").unlink()
    files_before, entries_before = read_files(), Ledger(key_workspace).entries()
    exit_status, stdout, stderr = run_cli(*EMBED_ARGUMENTS, "--message", "second buyer", *options)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert BUYERS[0] in stderr
    assert (read_files(), Ledger(key_workspace).entries()) == (files_before, entries_before)


def test_buyers_copy_among_the_sources_is_not_issued_to_others(run_cli):
    run_cli("embed", "scene.ply", "-o", "assets/returned.ply", "--key", "studio.key", "--message", BUYERS[0])
    assert "already contains this key's mark" in run_cli(*EMBED_LIST_ARGUMENTS)[2]
    assert not list(Path("sold").glob("Zo*/returned.ply"))


def test_run_resumes_in_a_renamed_output_directory(key_workspace, run_cli):
    receipts = issue(plan_orders("assets", "sold", key_workspace, BUYERS), key_workspace, workers=Workers(1))
    assert next(receipts).is_newly_issued and next(receipts).is_newly_issued
    receipts.close()
    Path("sold").rename("renamed")
    min(read_files("renamed")).unlink()
    assert "verified: 3. Already issued: 1." in run_cli(*EMBED_LIST_ARGUMENTS, "-o", "renamed")[1]
    assert_issued_once(key_workspace, 4, "renamed")


def test_concurrent_runs_issue_each_copy_once(key_workspace):
    write_buyer_list([f"buyer {number}" for number in range(6)])
    processes = [
        subprocess.Popen([*CLI_COMMAND, *EMBED_LIST_ARGUMENTS], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    assert sum(process.communicate()[0].count("Wrote") for process in processes) == 12
    assert [process.returncode for process in processes] == [0, 0]
    assert_issued_once(key_workspace, 12)


def test_run_resumes_after_sigkill(key_workspace, run_cli):
    write_buyer_list([f"buyer {number}" for number in range(12)])
    command = [*CLI_COMMAND, *EMBED_LIST_ARGUMENTS, "--workers", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline().startswith(b"Wrote")
        children = psutil.Process(process.pid).children()
        process.kill()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    exit_status, stdout, _ = run_cli(*EMBED_LIST_ARGUMENTS)
    assert exit_status == 0
    assert 0 < stdout.count("Wrote") < 24
    assert_issued_once(key_workspace, 24)


def test_cluster_issues_every_copy_after_a_worker_is_killed(key_workspace):
    orders = plan_orders("assets", "sold", key_workspace, [f"buyer {number}" for number in range(12)])
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        receipts = issue(orders, key_workspace, workers=Workers(scheduler=cluster.scheduler_address))
        first_receipt = next(receipts)
        worker_pid = cluster.workers[0].pid
        os.kill(worker_pid, signal.SIGKILL)
        assert [receipt.error for receipt in (first_receipt, *receipts)] == [None] * 24
        assert not psutil.pid_exists(worker_pid)
    assert_issued_once(key_workspace, 24)
