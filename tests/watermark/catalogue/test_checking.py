"""Verification of many files: key rings, resuming, concurrent runs and clusters."""

import json
from pathlib import Path

import pytest
from distributed import LocalCluster

from nerfstudio_protect import Verifier, create_key, embed
from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.watermark.catalogue.checking import check_files
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.workers import Workers
from tests.watermark.scenes import generate_splats

SUSPECT_PATHS = ["files/0.ply", "files/1.ply", "files/2.ply"]


@pytest.fixture(autouse=True)
def key(key_workspace):
    Path("files").mkdir()
    write_splats(generate_splats(500, seed=1), SUSPECT_PATHS[0])
    write_splats(generate_splats(500, seed=2), SUSPECT_PATHS[1])
    embed("scene.ply", SUSPECT_PATHS[2], key_workspace, "ACME", radiance=False)
    return key_workspace


def test_worker_processes_check_a_directory_against_a_key_ring(run_cli):
    Path("ring").mkdir()
    for index in range(6):
        create_key(f"ring/seller {index}.KEY")
    options = ("--key", "ring", "studio.key", "--json", "--workers", 2, "--report", "report.html")
    exit_status, stdout, _ = run_cli("verify", "files", *options)
    messages = [[match["message"] for match in json.loads(line)["matches"]] for line in stdout.splitlines()]
    assert (exit_status, messages) == (0, [[], [], ["ACME"]])
    assert Path("report.html").read_text().count("descends from the copy marked") == 1


def test_a_run_resumes_and_searches_only_changed_and_remaining_files(key, cache_directory, monkeypatch):
    verifier, searched_names, search = Verifier([key]), [], Verifier.search
    interrupted_run = check_files(SUSPECT_PATHS, verifier, Workers(1))
    assert not any(next(interrupted_run).result["found"] for _ in range(2))
    interrupted_run.close()
    write_splats(mark_splats(generate_splats(2000), key, 5), SUSPECT_PATHS[1])

    def record_search(self, suspect):
        searched_names.append(suspect.name)
        return search(self, suspect)

    monkeypatch.setattr(Verifier, "search", record_search)
    assert [outcome.result["found"] for outcome in check_files(SUSPECT_PATHS, verifier, Workers(1))] == [
        False,
        True,
        True,
    ]
    assert searched_names == SUSPECT_PATHS[1:]
    assert not any(cache_directory.iterdir())


def test_a_run_is_independent_of_one_that_starts_and_ends_during_it(key, run_cli, cache_directory):
    active_run = check_files(SUSPECT_PATHS, Verifier([key]), Workers(1))
    first_outcome = next(active_run)
    exit_status, stdout, _ = run_cli("verify", *SUSPECT_PATHS, "--key", "studio.key", "--json", "--workers", 1)
    results = [outcome.result for outcome in (first_outcome, *active_run)]
    assert exit_status == 0
    assert [result["found"] for result in results] == [False, False, True]
    assert [json.loads(line)["found"] for line in stdout.splitlines()] == [False, False, True]
    assert not any(cache_directory.iterdir())


def test_a_cluster_prints_relative_paths_and_no_secret(key, run_cli):
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        exit_status, stdout, stderr = run_cli(
            "verify", "files", "--key", "studio.key", "--scheduler", cluster.scheduler_address
        )
    assert (exit_status, stdout.count("MARK FOUND")) == (0, 1)
    assert stdout.startswith(SUSPECT_PATHS[0])
    assert key.secret.hex() not in stdout + stderr
