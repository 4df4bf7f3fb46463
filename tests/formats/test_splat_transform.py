"""Agreement with PlayCanvas's splat-transform, with Niantic's spz library, and with files from other tools."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nerfstudio_protect.splats.formats import get_copy_name, read_splats, splat_files, write_splats
from nerfstudio_protect.splats.scene import FIELDS, opacities_to_gains, opacities_to_logits
from tests.formats import writers
from tests.formats.scenes import (
    TOLERANCES,
    assert_close,
    assert_equal,
    assert_unreadable,
    generate_scene,
    perturb_carriers,
    write_and_read,
)

CONVERTER_PATH = shutil.which("splat-transform")
requires_converter = pytest.mark.skipif(not CONVERTER_PATH, reason="splat-transform is not on PATH")
FLOAT_TOLERANCES = dict.fromkeys(FIELDS, 1e-5)


def run_converter(*arguments):
    subprocess.run([CONVERTER_PATH, "-g", "cpu", "--max-workers", "0", *arguments], check=True, capture_output=True)
    return arguments[-1]


def assert_converter_agrees(path, tmp_path, tolerances=FLOAT_TOLERANCES, options=()):
    expected = read_splats(run_converter(*options, path, tmp_path / "converted.ply"))
    actual = read_splats(path).select_finest_level()
    assert_close(actual, expected, tolerances)
    assert (actual.antialiased, actual.is_2dgs) == (expected.antialiased, expected.is_2dgs)


@requires_converter
@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz", ".splat", ".sog", ".glb"])
def test_converter_reads_marked_files(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    splats = replace(generate_scene(degree=4 if suffix == ".spz" else 3), antialiased=True)
    write_splats(perturb_carriers(write_and_read(splats, path)), path)
    # splat-transform decodes a .splat rotation with 127.5 as zero, and that format's own viewer with 128.
    assert_converter_agrees(path, tmp_path, FLOAT_TOLERANCES | ({"quats": 0.01} if suffix == ".splat" else {}))


@requires_converter
def test_converter_reads_2dgs_degree_four_and_opacity_above_one_from_sog(tmp_path):
    splats, opacities = generate_scene(degree=4), np.linspace(0.1, 1.5, 600)
    splats = replace(splats, opacity_logits=opacities_to_logits(opacities), opacity_gains=opacities_to_gains(opacities))
    write_splats(replace(splats, log_scales=splats.log_scales[:, :2]), tmp_path / "a.sog")
    assert_converter_agrees(tmp_path / "a.sog", tmp_path)


@requires_converter
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.compressed.ply", []),
        ("a.spz", []),
        ("a.spz", ["--spz-version", "3"]),
        ("a.sog", ["--sh-palette-size", "64", "-i", "1"]),
        ("meta.json", ["--sog-version", "2", "--sh-palette-size", "64", "-i", "1"]),
    ],
)
def test_quantized_converter_output_is_decoded_identically(name, options, tmp_path):
    write_splats(replace(generate_scene(300, degree=2), antialiased=True), tmp_path / "scene.ply")
    assert_converter_agrees(run_converter(*options, tmp_path / "scene.ply", tmp_path / name), tmp_path)


@requires_converter
@pytest.mark.parametrize("name", ["a.glb", "a.csv", "a.html"])
def test_converter_output_matches_its_source(name, tmp_path):
    splats = generate_scene(300, degree=0 if name == "a.html" else 3)
    write_splats(splats, tmp_path / "scene.ply")
    decoded_splats = read_splats(run_converter(tmp_path / "scene.ply", tmp_path / name))
    if name == "a.html":  # The embedded SOG is in Morton order.
        distances = np.linalg.norm(decoded_splats.means[:, None] - splats.means, axis=2)
        assert_close(decoded_splats, splats.take(distances.argmin(axis=1)), TOLERANCES[".sog"], factor=4)
    else:
        assert_close(decoded_splats, splats, FLOAT_TOLERANCES)


@requires_converter
def test_converter_reads_its_streamed_sog_after_marking(tmp_path):
    write_splats(generate_scene(300, degree=0), tmp_path / "0.ply")
    write_splats(generate_scene(100, degree=0, seed=1), tmp_path / "1.ply")
    index = run_converter(tmp_path / "0.ply", "-l", "0", tmp_path / "1.ply", "-l", "1", tmp_path / "a/lod-meta.json")
    marked_splats = perturb_carriers(read_splats(index))
    write_splats(marked_splats, tmp_path / "b")
    coarse_splats = read_splats(run_converter("-L", "1", tmp_path / "b/lod-meta.json", tmp_path / "coarse.ply"))
    assert_close(
        coarse_splats, marked_splats.take(marked_splats.lod_levels == 1), TOLERANCES[".sog"] | {"opacity_logits": 5e-3}
    )


@requires_converter
@pytest.mark.parametrize("level", [0, 1, 2])
def test_ksplat_is_decoded_like_the_converter(level, tmp_path):
    splats = generate_scene(700, degree=2)
    path = writers.write_ksplat(tmp_path / "a.ksplat", splats, level)
    assert_close(read_splats(path), splats, dict.fromkeys(FIELDS, 7e-3))
    assert_converter_agrees(path, tmp_path)


@requires_converter
@pytest.mark.parametrize("write_scene", [writers.write_lcc, writers.write_lcc2])
def test_lcc_is_decoded_like_the_converter(write_scene, tmp_path):
    path = write_scene(tmp_path / "a", [generate_scene(300, degree=3), generate_scene(100, degree=3, seed=1)])
    assert len(read_splats(path.parent)) == 400
    assert_converter_agrees(path, tmp_path, options=["-L", "0"])


@pytest.mark.parametrize("degree", [0, 3])
def test_lcc_environment_is_decoded_like_a_level(degree, tmp_path):
    splats = generate_scene(40, degree)
    decoded_splats = read_splats(writers.write_lcc(tmp_path / "a", [splats], environment=splats))
    assert_equal(decoded_splats.take(slice(40, None)), decoded_splats.take(slice(40)))


@requires_converter
def test_niantic_library_converts_new_spz_files_from_their_declared_axes(tmp_path):
    splats = generate_scene(5)
    write_splats(splats, tmp_path / "a.spz")
    script = """
        const spz = await (await import("@adobe/spz")).default();
        const data = (await import("node:fs")).readFileSync(process.argv[1]);
        console.log(JSON.stringify([...spz.loadSpzFromBuffer(data, {to: spz.CoordinateSystem.RUB}).positions]));
    """
    command = ["node", "--input-type=module", "-e", script, tmp_path / "a.spz"]
    output = subprocess.run(command, cwd=Path(CONVERTER_PATH).resolve().parent, check=True, capture_output=True).stdout
    positions = np.reshape(json.loads(output.splitlines()[-1]), (5, 3))
    np.testing.assert_allclose(positions, splats.means * [1, -1, -1], atol=1e-4)


def test_real_files_keep_unchanged_fields_when_rewritten(real_data, tmp_path):
    expected_errors = {"brush-init.ply": "point cloud", "mesh-not-a-splat.ply": "mesh"}
    paths = splat_files(real_data / "formats") + splat_files(real_data / "splats")
    assert len(paths) > len(expected_errors)
    for path in paths:
        if path.name in expected_errors:
            assert_unreadable(path, expected_errors[path.name])
            continue
        marked_splats = perturb_carriers(read_splats(path))
        assert marked_splats.get_finite_mask().all()
        decoded_splats = write_and_read(marked_splats, tmp_path / get_copy_name(path))
        assert_equal(decoded_splats, marked_splats, ["means", "quats", "sh_rest"])
        assert np.abs(decoded_splats.log_scales - marked_splats.log_scales).max() < 0.08, path.name


@pytest.mark.parametrize("suffix", [".splat", ".spz"])
def test_real_scene_agrees_across_formats(suffix, real_data):
    ply, quantized_splats = (read_splats(real_data / f"formats/three-points{name}") for name in (".ply", suffix))
    assert_close(
        quantized_splats, ply, {field: TOLERANCES[suffix][field] for field in ("log_scales", "sh_dc")}, factor=2
    )
    np.testing.assert_allclose(np.abs(quantized_splats.means), np.abs(ply.means), atol=2e-4)
