"""Compatibility tests on files from release 1.0.0. Never regenerate them: a breaking change needs a migration.

The key is used only here. The runs' hash tables are short repeated patterns, so that they compress well.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from nerfstudio.scripts.exporter import ExportGaussianSplat
from nerfstudio.utils.eval_utils import eval_setup
from PIL import Image

from nerfstudio_protect.aegis.rays import generate_camera_rays, render_rays
from nerfstudio_protect.cli import main
from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.studio.aegis.api import open_protected
from nerfstudio_protect.studio.aegis.voxels import write_voxels
from nerfstudio_protect.utils import metrics
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.keys import load_key
from nerfstudio_protect.watermark.ledger import Ledger, compute_sha256
from nerfstudio_protect.watermark.verification import verify

FIXTURE_DIRECTORY = Path(__file__).with_name("format-1")
BUYER = "ACME, order 1042"


@pytest.fixture(scope="module")
def studio_directory(tmp_path_factory):
    copy = shutil.copytree(FIXTURE_DIRECTORY, tmp_path_factory.mktemp("stored") / "studio")
    with tarfile.open(copy / "runs.tar.xz") as archive:
        archive.extractall(copy, filter="data")
    return copy


@pytest.fixture
def run_verify(studio_directory, monkeypatch, capsys):
    monkeypatch.chdir(studio_directory)

    def run_verify(*arguments, key="studio.key"):
        main(["verify", *arguments, "--key", key, "--json"])
        return [(match["payload"], match["message"]) for match in json.loads(capsys.readouterr().out)["matches"]]

    return run_verify


@pytest.mark.parametrize("name", ["keyed.ply", "keyed.spz", "worn.ply", "shot.jpg"])
def test_marks_identify_their_buyer(name, run_verify):
    assert run_verify(name) == [("be42322cbb0ebf43", BUYER)]


def test_payload_is_decoded_without_the_ledger(run_verify):
    shutil.copy("studio.key", "no_ledger.key")
    assert run_verify("keyed.ply", key="no_ledger.key") == [("be42322cbb0ebf43", None)]


def test_learned_mark_and_its_image_are_decoded(run_verify):
    assert run_verify("learned.spz", "--image-out", "decoded.png") == [("a64f", "Zoë")]
    assert metrics.compute_psnr(*(np.asarray(Image.open(name)) for name in ("decoded.png", "logo.png"))) > 35


def test_ledger_preserves_its_entries_and_accepts_new_ones(studio_directory, tmp_path):
    for name in ("studio.key", "studio.key.ledger"):
        shutil.copy(studio_directory / name, tmp_path)
    key = load_key(tmp_path / "studio.key")
    first_entry = Ledger(key).entries()[0]
    assert (first_entry.number, first_entry.message, first_entry.issued[:10]) == (1, BUYER, "2027-01-04")
    assert (first_entry.output, first_entry.output_sha256) == (
        "/studio/keyed.ply",
        compute_sha256([studio_directory / "keyed.ply"]),
    )
    embed(studio_directory / "keyed.ply", tmp_path / "remarked.ply", key, BUYER)
    assert [entry.message for entry in Ledger(key).entries()] == [BUYER, BUYER, BUYER, "Zoë", BUYER, BUYER]


def test_a_learned_copy_is_not_marked_for_another_buyer(studio_directory, tmp_path):
    with pytest.raises(ProtectError, match="learned mark"):
        embed(
            studio_directory / "learned.spz",
            tmp_path / "remarked.ply",
            load_key(studio_directory / "studio.key"),
            BUYER,
        )


@pytest.mark.parametrize("recipe", ["default", "paper", "adv-ft"])
def test_protected_run_reproduces_its_stored_render_and_grid(recipe, studio_directory, tmp_path):
    run_directory = studio_directory / "runs" / recipe
    pipeline = eval_setup(run_directory / "config.yml")[1]
    with torch.no_grad():
        image = render_rays(pipeline.scene, generate_camera_rays(pipeline.eval_cameras[:1]), pipeline.device)[0].cpu()
    write_voxels(run_directory, tmp_path / "grid.npz", 8)
    with np.load(run_directory / "expected.npz") as expected, np.load(tmp_path / "grid.npz") as grid:
        assert metrics.compute_psnr(image, expected["protected"]) > metrics.compute_psnr(image, expected["clean"]) + 20
        assert np.abs(grid["rgbsigma"] - expected["rgbsigma"]).mean() < 0.01


def test_a_marked_run_exports_its_mark(studio_directory, tmp_path):
    ExportGaussianSplat(load_config=studio_directory / "runs/splat/config.yml", output_dir=tmp_path).main()
    verdict = verify(tmp_path / "splat.ply", load_key(studio_directory / "studio.key"))
    assert [attribution.message for attribution in verdict.attributions] == [BUYER]


def test_a_run_of_a_newer_format_is_rejected(studio_directory, tmp_path):
    text = (studio_directory / "runs/default/config.yml").read_text()
    (tmp_path / "config.yml").write_text(text.replace("format_version: 1", "format_version: 99"))
    with pytest.raises(ProtectError, match="newer format"):
        open_protected(tmp_path)
