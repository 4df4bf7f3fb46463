import os
import subprocess
import sys
from pathlib import Path

import pytest

from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.studio.aegis.api import open_protected, protect
from tests.aegis.helpers import TINY_NERFACTO, TOY, create_upstream_config, write_ball_dataset


@pytest.fixture(scope="session")
def base_run(tmp_path_factory):
    """The config.yml of a small upstream nerfacto that was trained on images of a ball."""
    directory = tmp_path_factory.mktemp("ball")
    write_ball_dataset(directory / "dataset")
    return train_nerfacto(
        create_upstream_config("nerfacto", directory / "dataset", directory / "outputs", **TINY_NERFACTO), 200, 256
    )


@pytest.fixture(scope="session")
def protected_trainer(base_run, tmp_path_factory):
    """The trainer that protected the ball against the toy target."""
    return protect(base_run, tmp_path_factory.mktemp("protected"), steps=60, targets=(TOY,), label="ball", closeness=32)


@pytest.fixture(scope="session")
def protected_run(protected_trainer):
    return protected_trainer.base_dir / "config.yml"


@pytest.fixture(scope="session")
def pipeline(protected_run):
    return open_protected(protected_run)


@pytest.fixture
def run_python(tmp_path):
    """A function that runs Python in an empty directory, with the toy target importable."""

    def run_python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONWARNINGS": "ignore"}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    return run_python
