"""Streamed SOG and Spark's level-of-detail spz."""

import gzip
import json
import shutil

import numpy as np
import pytest

from nerfstudio_protect.errors import InvalidArgumentError, OutputExistsError
from nerfstudio_protect.splats import formats
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.formats.contents import ItemKind, iter_items
from nerfstudio_protect.splats.scene import concatenate_splats
from tests.formats.scenes import (
    TOLERANCES,
    assert_close,
    assert_equal,
    assert_unreadable,
    generate_scene,
    perturb_carriers,
    read_directory,
    write_and_read,
    write_zip,
)
from tests.formats.writers import write_lod_spz, write_streamed_sog

LEVELS = [generate_scene(90), generate_scene(30, degree=0, seed=1)]


@pytest.fixture
def streamed_directory(tmp_path):
    return write_streamed_sog(tmp_path / "church", LEVELS, extras={"title": "Church"})


def test_streamed_sog_is_one_scene(streamed_directory, tmp_path):
    splats = read_splats(streamed_directory)
    assert_close(splats, concatenate_splats(LEVELS), TOLERANCES[".sog"])
    assert splats.lod_levels.tolist() == [0] * 90 + [1] * 30
    assert formats.splat_files(tmp_path) == [streamed_directory]
    assert formats.is_scene(streamed_directory)
    assert formats.get_copy_name(streamed_directory) == "church"
    assert sorted(formats.stored_files(streamed_directory)) == sorted(streamed_directory.rglob("*.*"))
    assert_equal(read_splats(streamed_directory / "lod-meta.json"), splats)
    assert_equal(read_splats(write_zip(tmp_path / "a.zip", read_directory(streamed_directory))), splats)


@pytest.mark.parametrize("name", ["copy", "copy/lod-meta.json"])
def test_all_levels_are_rewritten_and_the_index_is_unchanged(name, streamed_directory, tmp_path):
    marked_splats = perturb_carriers(read_splats(streamed_directory))
    write_splats(marked_splats, tmp_path / name)
    assert_close(write_and_read(marked_splats, tmp_path / name), marked_splats, TOLERANCES[".sog"])
    source_content, copy_content = read_directory(streamed_directory), read_directory(tmp_path / "copy")
    assert source_content.keys() == copy_content.keys()
    expected_names = {f"{level}_0/{name}" for level in (0, 1) for name in ("meta.json", "scales.webp", "sh0.webp")}
    assert {name for name in source_content if source_content[name] != copy_content[name]} == expected_names


def test_environment_is_part_of_the_finest_level(tmp_path):
    directory = write_streamed_sog(tmp_path / "a", LEVELS, environment="sky.sog")
    write_splats(generate_scene(5), directory / "sky.sog")
    marked_splats = perturb_carriers(read_splats(directory))
    assert len(marked_splats.select_finest_level()) == 95
    assert_close(write_and_read(marked_splats, tmp_path / "b"), marked_splats, TOLERANCES[".sog"])


def test_directory_with_other_files_is_never_replaced(streamed_directory):
    splats = read_splats(streamed_directory)
    (streamed_directory / "index.html").write_text("viewer")
    with pytest.raises(OutputExistsError, match=r"contains .*index\.html"):
        write_splats(splats, streamed_directory / "lod-meta.json")
    with pytest.raises(InvalidArgumentError, match="must end in"):
        write_splats(LEVELS[0], streamed_directory.with_name("copy"))


def test_chunks_of_an_incomplete_download_are_separate_scenes(streamed_directory):
    shutil.rmtree(streamed_directory / "0_0")
    kinds = {item.path: item.kind for item in iter_items(streamed_directory)}
    assert kinds == {streamed_directory: ItemKind.UNREADABLE, streamed_directory / "1_0": ItemKind.SCENE}
    assert_unreadable(streamed_directory, "0_0/meta.json' is missing")


@pytest.mark.parametrize(
    ("name", "cause"), [("../other/meta.json", "outside the scene's directory"), ("lod-meta.json", "does not name")]
)
def test_invalid_chunk_reference_is_rejected(name, cause, streamed_directory):
    index = json.loads((streamed_directory / "lod-meta.json").read_text())
    index["filenames"][1] = name
    (streamed_directory / "lod-meta.json").write_text(json.dumps(index))
    assert_unreadable(streamed_directory, cause)


def test_spz_tree_and_opacity_range_are_preserved(tmp_path):
    path, source = tmp_path / "a.spz", generate_scene(81)
    splats = read_splats(write_lod_spz(path, source))
    assert splats.lod_levels.tolist() == [1] * 10 + [0] * 71
    np.testing.assert_allclose(splats.unclamped_opacities, [*[1.6] * 10, *source.opacities[10:]], atol=4e-3)
    marked_splats = perturb_carriers(splats)
    assert_close(
        write_and_read(marked_splats, tmp_path / "b.spz"), marked_splats, TOLERANCES[".spz"] | {"opacity_logits": 4e-3}
    )
    source_content, copy_content = (gzip.decompress((tmp_path / name).read_bytes()) for name in ("a.spz", "b.spz"))
    assert (copy_content[:16], copy_content[-6 * 81 :]) == (source_content[:16], source_content[-6 * 81 :])


def test_conversion_reports_and_omits_coarse_levels(streamed_directory, tmp_path):
    lod_spz = write_lod_spz(tmp_path / "a.spz", generate_scene(81))
    for path, row_count in ((streamed_directory, 90), (lod_spz, 71)):
        splats = read_splats(path)
        (omission,) = formats.check_conversion(splats, "b.ply")
        assert "only the finest" in omission
        assert len(formats.arranged_for(splats, "b.ply")) == row_count
        assert_close(write_and_read(splats, tmp_path / "b.ply"), splats.select_finest_level(), {"means": 0})
        assert b"opacity_linear" not in (tmp_path / "b.ply").read_bytes()
