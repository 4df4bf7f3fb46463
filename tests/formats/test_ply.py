import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from plyfile import PlyData

from nerfstudio_protect.splats.chunks import CHUNK_ROWS
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import FIELDS
from tests.formats.scenes import (
    assert_close,
    assert_equal,
    assert_unreadable,
    generate_scene,
    get_properties,
    perturb_carriers,
    write_and_read,
)
from tests.formats.writers import (
    FACES,
    write_ply,
)

SCENE = generate_scene(40)
COLUMNS = get_properties(SCENE)
CARRIER_PREFIXES = ("scale_", "f_dc_", "opacity")
CAMERAS = np.array([(1.5, 640)], [("focal", "f8"), ("width", "u2")])


EXTRA_ELEMENTS = dict(before=[("face", FACES), ("camera", CAMERAS)], after=[("edge", FACES)])
VARIANTS = {
    "no normals": dict(columns=COLUMNS),
    "normals": dict(columns=COLUMNS | {name: np.zeros(40, "f4") for name in ("nx", "ny", "nz")}),
    "sorted properties": dict(columns=dict(sorted(COLUMNS.items()))),
    "reversed properties": dict(columns=dict(reversed(COLUMNS.items()))),
    "doubles": dict(columns={name: column.astype("f8") for name, column in COLUMNS.items()}),
    "extra properties": dict(columns={"label": np.arange(40, dtype="u1")} | COLUMNS | {"red": np.ones(40, "u1")}),
    "extra elements": dict(columns=COLUMNS, **EXTRA_ELEMENTS),
    "comments": dict(columns=COLUMNS, comments=["before end_header", "Vertical Axis: z"], obj_info=["scan 3"]),
    "CRLF": dict(columns=COLUMNS, crlf=True),
    "ASCII": dict(columns=COLUMNS | {"label": np.arange(40, dtype="i4")}, text=True, **EXTRA_ELEMENTS),
    "ASCII with CRLF": dict(columns=COLUMNS, text=True, crlf=True),
    "big-endian": dict(columns=COLUMNS, byte_order=">", **EXTRA_ELEMENTS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_is_decoded_and_rewriting_preserves_unchanged_data(variant, tmp_path):
    path, output = write_ply(tmp_path / "in.ply", **VARIANTS[variant]), tmp_path / "out.ply"
    splats = read_splats(path)
    assert_equal(splats, SCENE)
    write_splats(splats, output)
    assert output.read_bytes() == path.read_bytes()

    assert_equal(write_and_read(perturb_carriers(splats), output), perturb_carriers(SCENE))
    source_ply, output_ply = PlyData.read(path), PlyData.read(output)
    assert output_ply.header == source_ply.header
    for element in source_ply:
        for name in element.data.dtype.names:
            if not name.startswith(CARRIER_PREFIXES):
                assert [np.array(value).tolist() for value in output_ply[element.name][name]] == [
                    np.array(value).tolist() for value in element[name]
                ]


def test_all_fields_are_rewritten_across_chunks(tmp_path):
    splats, other_splats = (
        write_and_read(generate_scene(CHUNK_ROWS + 5), tmp_path / "a.ply"),
        generate_scene(CHUNK_ROWS + 5, seed=1),
    )
    assert_equal(write_and_read(replace(other_splats, source=splats.source), tmp_path / "b.ply"), other_splats)


def test_unchanged_doubles_keep_their_precision(tmp_path):
    columns = {name: column.astype("f8") + 1e-11 for name, column in COLUMNS.items()}
    splats = read_splats(write_ply(tmp_path / "in.ply", columns))
    write_splats(replace(splats, sh_dc=splats.sh_dc + np.float32([1, 0, 0])), tmp_path / "out.ply")
    rows = PlyData.read(tmp_path / "out.ply")["vertex"]
    assert [name for name in columns if not np.array_equal(rows[name], columns[name])] == ["f_dc_0"]


@pytest.mark.parametrize("text", [False, True])
def test_non_finite_rows_are_preserved(text, tmp_path):
    columns = {name: column.copy() for name, column in COLUMNS.items()}
    columns["opacity"][:2] = np.inf, -np.inf
    columns["x"][2], columns["f_dc_1"][3], columns["scale_0"][4] = np.nan, np.nan, -np.inf
    splats = read_splats(write_ply(tmp_path / "in.ply", columns, text=text))
    assert np.flatnonzero(~splats.get_finite_mask()).tolist() == [2, 3, 4]
    assert splats.opacities[:2].tolist() == [1, 0]
    assert_equal(write_and_read(perturb_carriers(splats), tmp_path / "out.ply"), perturb_carriers(splats))


def test_2dgs_keeps_two_axes(tmp_path):
    splats = read_splats(write_ply(tmp_path / "in.ply", {name: COLUMNS[name] for name in COLUMNS if name != "scale_2"}))
    np.testing.assert_array_equal(splats.log_scales, SCENE.log_scales[:, :2])
    for marked_splats in (perturb_carriers(splats), replace(perturb_carriers(splats), source=None)):
        assert_equal(write_and_read(marked_splats, tmp_path / "out.ply"), marked_splats)


def test_byte_colors_keep_their_dtype(tmp_path):
    rgb = dict(zip(("red", "green", "blue"), np.rint(SCENE.colors.T * 255).astype("u1"), strict=True))
    splats = read_splats(
        write_ply(
            tmp_path / "in.ply", {name: column for name, column in COLUMNS.items() if not name.startswith("f_")} | rgb
        )
    )
    np.testing.assert_allclose(splats.colors, SCENE.colors, atol=0.51 / 255)
    decoded_splats = write_and_read(perturb_carriers(splats), tmp_path / "out.ply")
    np.testing.assert_allclose(decoded_splats.colors, perturb_carriers(splats).colors, atol=0.51 / 255)
    assert PlyData.read(tmp_path / "out.ply")["vertex"]["red"].dtype == np.uint8


def test_linear_opacity_is_read_and_keeps_values_above_one(tmp_path):
    linear_opacities = np.linspace(0.1, 1.5, 40, dtype="f4")
    columns = {name: COLUMNS[name] for name in COLUMNS if name != "opacity"} | {"opacity_linear": linear_opacities}
    splats = read_splats(write_ply(tmp_path / "in.ply", columns))
    np.testing.assert_allclose(splats.opacities, linear_opacities.clip(max=1), atol=2e-6)
    write_splats(replace(splats, opacity_logits=np.append(0, splats.opacity_logits[1:])), tmp_path / "out.ply")
    assert PlyData.read(tmp_path / "out.ply")["vertex"]["opacity_linear"].tolist() == [0.5, *linear_opacities[1:]]


@pytest.mark.parametrize("variant", [None, "extra elements", "big-endian", "ASCII"])
def test_georeferenced_positions_lose_no_precision(variant, tmp_path):
    splats = read_splats(write_ply(tmp_path / "in.ply", **VARIANTS[variant])) if variant else SCENE
    distant_splats = replace(splats, means=splats.means + np.array([4.5e6, 5.2e6, 300]))
    decoded_splats = write_and_read(distant_splats, tmp_path / "far.ply")
    assert_equal(decoded_splats, distant_splats)
    assert_equal(
        write_and_read(perturb_carriers(decoded_splats), tmp_path / "marked.ply"), perturb_carriers(distant_splats)
    )


def test_twelve_million_gaussians_are_memory_mapped(tmp_path):
    path = tmp_path / "large.ply"
    write_splats(generate_scene(1, degree=0), path)
    header = path.read_bytes()[: -14 * 4].replace(b"vertex 1\n", b"vertex 12000000\n")
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + 12_000_000 * 14 * 4)
    splats = read_splats(path)
    path.unlink()
    assert splats.sh_rest.shape == (12_000_000, 0, 3)
    assert all(np.may_share_memory(getattr(splats, field), splats.source.vertices.rows) for field in FIELDS[:-1])


def test_mesh_and_point_cloud_errors_list_missing_properties(tmp_path):
    points = {name: COLUMNS[name] for name in "xyz"}
    assert_unreadable(write_ply(tmp_path / "a.ply", points), "point cloud.*lack f_dc_0.*opacity, scale_0.*rot_3")
    assert_unreadable(write_ply(tmp_path / "b.ply", points, after=[("face", FACES)]), "mesh.*lack f_dc_0")


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"vertex 40", b"vertex 41", "truncated.*41"),
        (b"vertex 40", b"vertex 4000000000000", "truncated.*4,000,000,000,000"),
        (b"vertex 40", b"vertex 0", "no Gaussians"),
        (b"vertex 40", b"vertex -1", "invalid PLY header line.*vertex -1"),
        (b"vertex 40", b"points 40", "no 'vertex' element"),
        (b"float opacity", b"int opacity", "opacity is an integer"),
        (b"float rot_3", b"float other", "lack rot_3"),
        (b"float f_rest_8", b"float other", "8 f_rest"),
        (b"ply\n", b"ply\n" + b"comment long\n" * 200_000, "header.*limit"),
        (b"ply\n", b"<html>\n", "page without a scene"),
        (b"ply\n", b"text\n", "not a PLY"),
    ],
    ids=range(11),
)
def test_invalid_header_is_rejected(old, new, cause, text, tmp_path):
    path = write_ply(tmp_path / "in.ply", COLUMNS, text=text)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert_unreadable(path, cause)


@pytest.mark.parametrize("disc_count", [15, 40])
def test_third_scale_of_minus_infinity_is_a_disc_and_is_preserved(disc_count, tmp_path):
    third_scales = np.where(np.arange(40) < disc_count, np.float32(-np.inf), COLUMNS["scale_2"])
    splats = read_splats(write_ply(tmp_path / "in.ply", COLUMNS | {"scale_2": third_scales}))
    assert splats.get_finite_mask().all()
    assert splats.is_2dgs == (disc_count == 40)
    assert (np.ptp(splats.log_scales_3d, axis=1) >= 12).sum() == disc_count
    decoded_splats = write_and_read(perturb_carriers(splats), tmp_path / "out.ply")
    np.testing.assert_array_equal(decoded_splats.log_scales[:, :2], perturb_carriers(splats).log_scales[:, :2])
    assert np.isneginf(PlyData.read(tmp_path / "out.ply")["vertex"]["scale_2"]).sum() == disc_count


def test_cloudcompare_prefix_is_removed(tmp_path):
    columns = {name if name in "xyz" else f"scalar_{name}": column for name, column in COLUMNS.items()}
    rgb = dict.fromkeys(("red", "green", "blue"), np.zeros(40, "u1"))
    splats = read_splats(write_ply(tmp_path / "in.ply", columns | rgb))
    assert_equal(splats, SCENE)
    assert_equal(write_and_read(perturb_carriers(splats), tmp_path / "out.ply"), perturb_carriers(SCENE))


def test_ushort_properties_are_float16_or_rejected(tmp_path):
    columns = {name: column.astype("f2").view("u2") for name, column in COLUMNS.items()}
    splats = read_splats(write_ply(tmp_path / "in.ply", columns))
    assert_close(splats, SCENE, dict.fromkeys(FIELDS, 2e-3))
    marked_splats = perturb_carriers(splats)
    assert_close(write_and_read(marked_splats, tmp_path / "out.ply"), marked_splats, dict.fromkeys(FIELDS, 2e-3))
    fixed_point = {name: np.linspace(0, 65535, 40).astype("u2") for name in COLUMNS}
    assert_unreadable(write_ply(tmp_path / "fixed.ply", fixed_point), "ushort properties are not float16")


def test_activated_scales_and_opacities_keep_their_encoding(tmp_path):
    expected = generate_scene(200)
    activated_splats = replace(expected, log_scales=np.exp(expected.log_scales), opacity_logits=expected.opacities)
    splats = read_splats(write_ply(tmp_path / "in.ply", get_properties(activated_splats)))
    assert_close(splats, expected, dict.fromkeys(FIELDS, 1e-5))
    marked_splats = perturb_carriers(splats)
    write_splats(marked_splats, tmp_path / "out.ply")
    vertices = PlyData.read(tmp_path / "out.ply")["vertex"]
    np.testing.assert_allclose(vertices["scale_1"], np.exp(marked_splats.log_scales[:, 1]), rtol=1e-5)
    np.testing.assert_allclose(vertices["opacity"], marked_splats.opacities, rtol=1e-5)


def test_activated_scales_are_detected_without_activated_opacities(tmp_path):
    expected = replace(generate_scene(200), means=generate_scene(200).means * 50)
    path = write_ply(tmp_path / "a.ply", get_properties(replace(expected, log_scales=np.exp(expected.log_scales))))
    assert_close(read_splats(path), expected, dict.fromkeys(FIELDS, 1e-5))


@pytest.mark.parametrize("extent", [10, 1000])
def test_positive_log_scales_of_a_scene_in_millimeters_are_not_linear(extent, tmp_path):
    splats = generate_scene(200)
    splats = replace(splats, means=splats.means * extent, log_scales=splats.log_scales + np.float32(np.log(1000)))
    assert splats.log_scales.min() > 0
    assert_equal(write_and_read(splats, tmp_path / "a.ply"), splats)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("has_rotation", [False, True])
def test_isotropic_gaussians_get_three_scales_when_needed(has_rotation, text, tmp_path):
    omitted_prefixes = ("scale_1", "scale_2") if has_rotation else ("scale_1", "scale_2", "rot_")
    columns = {name: column for name, column in COLUMNS.items() if not name.startswith(omitted_prefixes)}
    path = write_ply(tmp_path / "in.ply", columns | {"label": np.arange(40, dtype="u1")}, text=text, **EXTRA_ELEMENTS)
    splats, output = read_splats(path), tmp_path / "out.ply"
    np.testing.assert_array_equal(splats.log_scales, SCENE.log_scales[:, [0, 0, 0]])
    write_splats(splats, output)
    assert output.read_bytes() == path.read_bytes()
    assert_equal(write_and_read(perturb_carriers(splats), output), perturb_carriers(splats))
    assert PlyData.read(output)["vertex"]["label"].tolist() == list(range(40))


def test_scaffold_gs_error_names_the_required_export(tmp_path):
    columns = {name: column for name, column in COLUMNS.items() if not name.startswith("f_")}
    path = write_ply(tmp_path / "a.ply", columns | dict.fromkeys(("f_offset_0", "f_anchor_feat_0"), COLUMNS["x"]))
    assert_unreadable(path, "anchors of a Scaffold-GS model.*export the decoded Gaussians")


@pytest.mark.parametrize(
    ("comments", "is_antialiased"),
    [
        (["SplatRenderMode: mip"], True),
        (["postshot.anti_aliasing=1"], True),
        (["SplatRenderMode: mip", "postshot.anti_aliasing=0"], False),
    ],
)
def test_last_render_mode_comment_sets_the_antialiasing_flag(comments, is_antialiased, tmp_path):
    assert read_splats(write_ply(tmp_path / "a.ply", COLUMNS, comments=comments)).antialiased == is_antialiased


def test_ply_imports_no_optional_library(tmp_path):
    code = (
        "import sys; from nerfstudio_protect import read_splats, write_splats;"
        "write_splats(read_splats(sys.argv[1]), sys.argv[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, write_ply(tmp_path / "in.ply", COLUMNS)]
    loaded_modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "scipy", "numba", "nerfstudio", "PIL", "zstandard"} & set(loaded_modules)
