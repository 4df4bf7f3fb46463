import re
from functools import partial

import pytest
from PIL import Image

from nerfstudio_protect.demo import nerf, run
from nerfstudio_protect.errors import OutputExistsError
from tests.aegis.helpers import TOY, write_ball_dataset


def test_demo_traces_both_suspects_and_causes_misclassification(tmp_path, monkeypatch, run_cli):
    monkeypatch.setattr(run, "write_dataset", write_ball_dataset)
    settings = {"TARGET_MODEL": TOY, "LABEL": "ball", "BASE_STEP_COUNT": 150, "BASE_RAYS_PER_STEP": 256}
    for name, value in (settings | {"PROTECTION_STEP_COUNT": 60}).items():
        monkeypatch.setattr(nerf, name, value)
    monkeypatch.setattr(nerf, "protect", partial(nerf.protect, closeness=30))
    exit_status, stdout, _ = run_cli("demo", "-o", tmp_path / "demo")
    assert exit_status == 0
    assert "original.ply: no mark found" in stdout
    assert re.findall(r"(\w+\.\w+): MARK FOUND", stdout) == ["suspect.spz", "screenshot.jpg"]
    assert stdout.count('for "ACME, order 1042"') == 2
    assert re.search(r'predicts "ball" for 0 of (\d+) views \(\1 unprotected\)', stdout)
    assert [Image.open(tmp_path / "demo" / name).format for name in ("splat.png", "nerf.png")] == ["PNG", "PNG"]


def test_demo_rejects_an_existing_directory(tmp_path):
    with pytest.raises(OutputExistsError):
        run.run_demo(tmp_path, print)
