"""Properties that all writable formats share."""

from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.chunks import CHUNK_ROWS
from nerfstudio_protect.splats.formats import arranged_for, read_splats, write_splats
from nerfstudio_protect.splats.scene import FIELDS
from tests.formats.scenes import (
    QUANTIZED_SUFFIXES,
    SUFFIXES,
    TOLERANCES,
    assert_close,
    assert_equal,
    generate_scene,
    perturb_carriers,
    write_and_read,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("row_count", "degree"), [(1, 0), (256, 1), (257, 2), (700, 3), (CHUNK_ROWS + 300, 0)])
def test_round_trip_preserves_order_within_half_a_quantization_step(suffix, row_count, degree, tmp_path):
    splats = generate_scene(row_count, degree)
    decoded_splats = write_and_read(splats, tmp_path / f"a{suffix}")
    assert_close(decoded_splats, splats, TOLERANCES[suffix])
    assert all(getattr(decoded_splats, field).dtype == np.float32 for field in FIELDS)
    assert decoded_splats.sh_rest.shape[1] == (0 if suffix == ".splat" else splats.sh_rest.shape[1])


@pytest.mark.parametrize("suffix", [".ply", ".spz", ".sog"])
def test_sh_degree_four_is_preserved(suffix, tmp_path):
    # This degree needs SOG version 3, whose opacities and rotations have other quantization steps.
    tolerances = TOLERANCES[suffix] | ({"opacity_logits": 5e-3, "quats": 0.011} if suffix == ".sog" else {})
    splats = generate_scene(degree=4)
    assert_close(write_and_read(splats, tmp_path / f"a{suffix}"), splats, tolerances)


@pytest.mark.parametrize("suffix", [".compressed.ply", ".glb"])
def test_sh_degree_four_is_rejected_if_unsupported(suffix, tmp_path):
    with pytest.raises(ProtectError, match="up to degree 3"):
        write_splats(generate_scene(degree=4), tmp_path / f"a{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_unchanged_scene_is_rewritten_byte_for_byte(suffix, tmp_path):
    splats = write_and_read(generate_scene(), tmp_path / f"a{suffix}")
    write_splats(replace(splats, **{field: getattr(splats, field).copy() for field in FIELDS}), tmp_path / f"b{suffix}")
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("field", FIELDS)
def test_changing_one_field_preserves_the_others_exactly(suffix, field, tmp_path):
    path = tmp_path / f"a{suffix}"
    splats = write_and_read(generate_scene(), path)
    other_splats = generate_scene(degree=0 if suffix == ".splat" else 1, seed=2)
    changed_splats = replace(splats, **{field: getattr(other_splats, field)})
    decoded_splats = write_and_read(changed_splats, path)
    assert_equal(decoded_splats, splats, set(FIELDS) - {field})
    assert_close(decoded_splats, changed_splats, TOLERANCES[suffix])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_source_with_another_row_count_is_ignored(suffix, tmp_path):
    other_splats = replace(
        generate_scene(300, seed=3), source=write_and_read(generate_scene(), tmp_path / f"a{suffix}").source
    )
    assert_close(write_and_read(other_splats, tmp_path / f"b{suffix}"), other_splats, TOLERANCES[suffix])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_name_may_have_upper_case_spaces_and_accents(suffix, tmp_path):
    write_splats(generate_scene(), tmp_path / f"a{suffix}")
    decoded_splats = write_and_read(generate_scene(), tmp_path / f"Église n° 2{suffix.upper()}")
    assert_equal(decoded_splats, read_splats(tmp_path / f"a{suffix}"))


@pytest.mark.parametrize("suffix", [*QUANTIZED_SUFFIXES, ".glb"])
def test_non_finite_rows_do_not_affect_other_rows(suffix, tmp_path):
    splats = generate_scene()
    splats.opacity_logits[:2] = np.inf, -np.inf
    splats.means[2], splats.sh_dc[3], splats.quats[4], splats.opacity_logits[5] = np.nan, np.nan, np.nan, np.nan
    splats.log_scales[6, 0], splats.sh_rest[7], splats.quats[8] = -np.inf, np.nan, 0
    decoded_splats = write_and_read(splats, tmp_path / f"a{suffix}")
    assert_close(decoded_splats.take(slice(9, None)), splats.take(slice(9, None)), TOLERANCES[suffix], factor=4)
    np.testing.assert_allclose(
        decoded_splats.opacities[[0, 1, 2, 3, 4, 5, 6]], [1, 0, 0, 0, 0, 0, splats.opacities[6]], atol=2e-3
    )
    assert decoded_splats.log_scales[6, 0] <= -10


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_2dgs_is_flagged_or_gets_a_thin_third_axis(suffix, tmp_path):
    disc_splats = replace(generate_scene(), log_scales=generate_scene().log_scales[:, :2])
    decoded_splats = write_and_read(disc_splats, tmp_path / f"a{suffix}")
    np.testing.assert_allclose(decoded_splats.log_scales[:, :2], disc_splats.log_scales, atol=0.032)
    assert decoded_splats.log_scales_3d[:, 2].max() <= -10
    assert decoded_splats.is_2dgs == (suffix in (".ply", ".compressed.ply", ".sog"))


@pytest.mark.parametrize("suffix", [*QUANTIZED_SUFFIXES, ".glb"])
@pytest.mark.parametrize("offset", [5e6, 5e7])
def test_georeferenced_positions_are_rejected_if_precision_is_lost(suffix, offset, tmp_path):
    distant_splats = replace(generate_scene(), means=generate_scene().means + np.full(3, offset))
    with pytest.raises(ProtectError, match=r"coordinate.*write a \.ply"):
        write_splats(distant_splats, tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".compressed.ply", ".sog"])
def test_distant_positions_are_decoded_as_float64(suffix, tmp_path):
    distant_splats = replace(generate_scene(), means=generate_scene().means + np.full(3, 3000.0))
    decoded_splats = write_and_read(distant_splats, tmp_path / f"a{suffix}")
    assert decoded_splats.means.dtype == np.float64
    np.testing.assert_allclose(
        decoded_splats.means, distant_splats.means, rtol=0, atol=1.2 * TOLERANCES[suffix]["means"]
    )


def test_compressed_ply_needs_morton_order(tmp_path):
    path, splats = tmp_path / "a.compressed.ply", generate_scene(20_000, degree=0)
    splats.means[::100] *= 1000
    with pytest.raises(ProtectError, match="insufficient position precision"):
        write_splats(splats, path)
    sorted_splats = arranged_for(splats, path)
    assert_equal(sorted_splats.take(np.lexsort(sorted_splats.quats.T)), splats.take(np.lexsort(splats.quats.T)))
    decoded_splats = write_and_read(sorted_splats, path)
    assert np.median(np.abs(decoded_splats.means - sorted_splats.means)) < 1e-3
    marked_splats = perturb_carriers(decoded_splats)
    assert arranged_for(marked_splats, path) is marked_splats
    assert arranged_for(splats, tmp_path / "a.sog") is splats


def test_compressed_ply_without_color_bounds_keeps_its_encoding(tmp_path):
    path, splats = tmp_path / "a.ply", generate_scene(200, degree=0)
    splats.sh_dc[:2] = [[-1.7724539], [1.7724539]]
    expected = write_and_read(splats, tmp_path / "a.compressed.ply")
    header, body = (tmp_path / "a.compressed.ply").read_bytes().split(b"end_header\n")
    color_ranges = b"".join(b"property float %b_%c\n" % (end, c) for end in (b"min", b"max") for c in b"rgb")
    path.write_bytes(header.replace(color_ranges, b"") + b"end_header\n" + body[:48] + body[72:])
    assert_close(read_splats(path), expected, dict.fromkeys(FIELDS, 1e-6))
    marked_splats = perturb_carriers(read_splats(path))
    decoded_splats = write_and_read(marked_splats, tmp_path / "b.ply")
    assert_close(
        decoded_splats.take(slice(2, None)),
        marked_splats.take(slice(2, None)),
        TOLERANCES[".compressed.ply"],
        factor=1.1,
    )
    assert (tmp_path / "b.ply").read_bytes().startswith(header.replace(color_ranges, b""))
    assert_equal(write_and_read(expected, tmp_path / "decompressed.ply"), expected)
    assert b"packed_position" not in (tmp_path / "decompressed.ply").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_objects_and_string_paths_produce_the_same_bytes(suffix, tmp_path):
    path, file, rewritten_file = tmp_path / f"a{suffix}", BytesIO(), BytesIO()
    write_splats(generate_scene(), str(path))
    write_splats(generate_scene(), file, suffix)
    assert file.getvalue() == path.read_bytes()
    assert_equal(read_splats(file), read_splats(str(path)))
    write_splats(read_splats(path), rewritten_file)
    assert rewritten_file.getvalue() == file.getvalue()


def test_invalid_output_or_scene_is_rejected(tmp_path):
    for splats, name, cause in [
        (generate_scene(), "a.ckpt", "must end in"),
        (generate_scene(), "missing/a.ply", "does not exist"),
        (generate_scene(0), "a.ply", "no Gaussians"),
        (replace(generate_scene(), means=generate_scene().means * np.nan), "a.sog", "finite"),
        (replace(generate_scene(), log_scales=generate_scene().log_scales - 10), "a.spz", "outside the range"),
    ]:
        with pytest.raises(ProtectError, match=cause):
            write_splats(splats, tmp_path / name)
    assert not list(tmp_path.iterdir())
