import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from nerfstudio_protect.cli import main
from nerfstudio_protect.splats.formats import write_splats
from nerfstudio_protect.watermark import keys
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.workers import SINGLE_THREAD_ENVIRONMENT
from tests.watermark.scenes import generate_splats

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Limit each test process to one thread, because there is one process per core."""
    for name in SINGLE_THREAD_ENVIRONMENT:
        os.environ.setdefault(name, "1")


def pytest_runtest_setup(item):
    # Seed the keys that the test and its fixtures create, so that every detection result is reproducible.
    keys.secrets = SimpleNamespace(token_bytes=random.Random(item.nodeid).randbytes)
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Replace the user's cache directory with an empty one, in this process."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: directory)
    return directory


@pytest.fixture(scope="session")
def real_data():
    """The directory that NS_PROTECT_DATA names. The test is skipped if the variable is not set."""
    if not os.environ.get("NS_PROTECT_DATA"):
        pytest.skip("NS_PROTECT_DATA is not set")
    return Path(os.environ["NS_PROTECT_DATA"]).resolve()


@pytest.fixture
def key_workspace(tmp_path, monkeypatch):
    """Change to a new directory that contains studio.key and an unmarked scene.ply, and return the key."""
    monkeypatch.chdir(tmp_path)
    write_splats(generate_splats(3000, degree=1), "scene.ply")
    return create_key(tmp_path / "studio.key", bytes(range(100, 132)))


@pytest.fixture
def run_cli(capsys):
    """A function that runs ns-protect in this process, and returns its exit status, stdout and stderr."""

    def run_cli(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        return (exit_status, *capsys.readouterr())

    return run_cli
