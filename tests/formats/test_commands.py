"""Unusual sources and containers through the embed and verify commands."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import opacities_to_gains, opacities_to_logits
from nerfstudio_protect.watermark.ledger import Ledger
from tests.formats import writers
from tests.formats.scenes import get_properties, write_zip
from tests.watermark.scenes import generate_splats

SCENE = generate_splats(3000)
COLUMNS = get_properties(SCENE)
OPACITIES = 1.5 * SCENE.opacities
HIGH_OPACITY_SCENE = replace(
    SCENE, opacity_logits=opacities_to_logits(OPACITIES), opacity_gains=opacities_to_gains(OPACITIES)
)
PLY_VARIANTS = {
    "2DGS with minus infinity": COLUMNS | {"scale_2": np.full(3000, -np.inf, "f4")},
    "merged 2DGS": COLUMNS | {"scale_2": np.where(np.arange(3000) < 2000, np.float32(-np.inf), COLUMNS["scale_2"])},
    "float16 in ushort": {name: column.astype("f2").view("u2") for name, column in COLUMNS.items()},
    "activated": get_properties(replace(SCENE, log_scales=np.exp(SCENE.log_scales), opacity_logits=SCENE.opacities)),
    "isotropic": {name: column for name, column in COLUMNS.items() if name not in ("scale_1", "scale_2")},
}


@pytest.fixture
def embed_copy(key_workspace, run_cli):
    return lambda source, output: run_cli("embed", source, "-o", output, "--key", "studio.key", "--message", "Buyer A")


@pytest.fixture
def assert_traced(run_cli):
    def assert_traced(path, expected_name=None):
        exit_status, output, _ = run_cli("verify", path, "--key", "studio.key", "--json")
        (verdict,) = map(json.loads, output.splitlines())
        assert (exit_status, verdict["file"]) == (0, expected_name or path)
        assert [match["message"] for match in verdict["matches"]] == ["Buyer A"]

    return assert_traced


@pytest.mark.parametrize("variant", PLY_VARIANTS)
def test_ply_variant_is_marked_and_traced(variant, embed_copy, assert_traced):
    writers.write_ply(Path("source.ply"), PLY_VARIANTS[variant])
    assert embed_copy("source.ply", "copy.ply")[0] == 0
    assert_traced("copy.ply")


def test_streamed_sog_has_one_entry_and_one_verdict_and_each_chunk_is_traced(key_workspace, embed_copy, assert_traced):
    writers.write_streamed_sog(Path("source"), [SCENE, generate_splats(1000, seed=1)])
    assert embed_copy("source", "copy")[0] == 0
    assert len(Ledger(key_workspace).entries()) == 1
    assert_traced("copy")
    for chunk in ("0_0", "1_0"):
        shutil.copytree(f"copy/{chunk}", chunk)
        assert_traced(chunk)


def test_every_level_of_an_spz_tree_is_marked(embed_copy, assert_traced):
    assert embed_copy(writers.write_lod_spz(Path("source.spz"), generate_splats(8000)), "copy.spz")[0] == 0
    copy = read_splats("copy.spz")
    for level in (0, 1):
        write_splats(copy.take(copy.lod_levels == level), "level.ply")
        assert_traced("level.ply")


@pytest.mark.parametrize("suffix", [".glb", ".spz.glb"])
def test_glb_is_traced_inside_an_asset_pack(suffix, embed_copy, assert_traced):
    assert embed_copy("scene.ply", f"copy{suffix}")[0] == 0
    write_zip("pack.zip", {"Assets/scene.bytes": Path(f"copy{suffix}").read_bytes()})
    assert_traced("pack.zip", "pack.zip/Assets/scene.bytes")


def test_opacity_above_one_is_preserved_or_nothing_is_written(embed_copy, assert_traced):
    write_splats(HIGH_OPACITY_SCENE, "source.ply")
    exit_status, _, stderr = embed_copy("source.ply", "copy.spz")
    assert (exit_status, Path("copy.spz").exists()) == (2, False)
    assert "stores opacities up to 1" in stderr
    assert embed_copy("source.ply", "copy.sog")[0] == 0
    assert np.abs(read_splats("copy.sog").unclamped_opacities - OPACITIES).mean() < 0.03
    assert_traced("copy.sog")


def test_omitted_flag_is_reported(embed_copy):
    write_splats(replace(SCENE, antialiased=True), "source.ply")
    exit_status, _, stderr = embed_copy("source.ply", "copy.glb")
    assert exit_status == 0
    assert "glb cannot store the antialiasing flag" in stderr


@pytest.mark.parametrize(
    "name", ["uploads", "marked-2dgs-merged.ply", "marked-cloudcompare.ply", "marked-half-as-ushort.ply"]
)
def test_real_marked_files_are_traced(name, real_data, run_cli, tmp_path):
    for path in (Path(__file__).parents[1] / "stored/format-1").glob("studio.key*"):
        shutil.copy(path, tmp_path)
    arguments = real_data / "cases" / name, "--key", tmp_path / "studio.key", "--message", "Buyer A"
    assert run_cli("verify", *arguments)[0] == 0
