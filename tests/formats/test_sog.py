import json
import struct
import zipfile
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.formats import read_splats, stored_files, write_splats
from nerfstudio_protect.splats.formats.codebook import PALETTE_SIZE, fit_scalar_codebook, fit_vector_palette
from tests.formats.scenes import (
    TOLERANCES,
    assert_close,
    assert_equal,
    assert_unreadable,
    encode_image,
    generate_scene,
    perturb_carriers,
    read_members,
    write_and_read,
    write_zip,
)


@pytest.fixture
def sog_members(tmp_path):
    """The members of a SOG file of 16 Gaussians, with meta.json parsed."""
    write_splats(generate_scene(16), tmp_path / "clean.sog")
    members = read_members(tmp_path / "clean.sog")
    return members | {"meta.json": json.loads(members["meta.json"])}


def extract_files(sog_members, directory):
    with zipfile.ZipFile(write_zip(directory.with_suffix(".zip"), sog_members)) as archive:
        archive.extractall(directory)
    return directory


def test_zip_directory_and_meta_json_decode_to_the_same_scene(sog_members, tmp_path):
    directory = extract_files(sog_members, tmp_path / "scene")
    nested_path = write_zip(tmp_path / "nested.sog", {f"scene/{name}": data for name, data in sog_members.items()})
    for path in (directory, directory / "meta.json", nested_path):
        assert_equal(read_splats(path), read_splats(tmp_path / "clean.sog"))
    (directory / "notes.txt").touch()
    assert (
        sorted(stored_files(directory))
        == sorted(stored_files(directory / "meta.json"))
        == sorted(directory / n for n in sog_members)
    )
    assert stored_files(nested_path) == [nested_path]


def test_marking_changes_two_textures_and_preserves_metadata(sog_members, tmp_path):
    sog_members["meta.json"]["antialias"] = True
    write_splats(perturb_carriers(read_splats(extract_files(sog_members, tmp_path / "scene"))), tmp_path / "out.sog")
    output_members = read_members(tmp_path / "out.sog")
    assert {name for name in sog_members if output_members[name] != sog_members[name]} == {
        "scales.webp",
        "sh0.webp",
        "meta.json",
    }
    assert json.loads(output_members["meta.json"])["antialias"]


def test_version_1_is_read_and_written_as_version_2(sog_members, tmp_path):
    meta = sog_members["meta.json"]
    del meta["version"], meta["count"]
    meta["means"]["shape"] = [16, 3]
    meta["scales"] = {"mins": [-6, -5, -4], "maxs": [-1, 0, 1], "files": ["scales.webp"]}
    meta["sh0"] = {"mins": [-1, -1, -1, -5], "maxs": [1, 1, 1, 5], "files": ["sh0.webp"]}
    meta["shN"] = {"mins": -1, "maxs": 1, "files": meta["shN"]["files"]}
    sog_members["scales.webp"] = sog_members["sh0.webp"] = encode_image(np.tile([0, 51, 255, 204], (4, 4, 1)))
    splats = read_splats(write_zip(tmp_path / "old.sog", sog_members))
    np.testing.assert_allclose(splats.log_scales[5], [-6, -4, 1], atol=1e-6)
    np.testing.assert_allclose([*splats.sh_dc[5], splats.opacity_logits[5]], [-1, -0.6, 1, 3], atol=1e-6)
    decoded_splats = write_and_read(perturb_carriers(splats), tmp_path / "new.sog")
    assert_equal(decoded_splats, splats, ["means", "quats", "sh_rest"])
    assert_close(decoded_splats, perturb_carriers(splats), TOLERANCES[".sog"])


def test_version_3_keeps_its_version_and_blind_data(sog_members, tmp_path):
    sog_members["meta.json"] |= {
        "version": 3,
        "blind": [{"files": ["ids.webp"], "fields": [{"name": "id", "type": "u8"}]}],
    }
    sog_members["ids.webp"] = encode_image(np.arange(48).reshape(4, 4, 3))
    sog_members["quats.webp"] = encode_image(np.tile([[128, 128, 128], [128, 255, 128]], (4, 2, 1)))
    sog_members["sh0.webp"] = encode_image(np.tile([[1, 2, 3, 102], [1, 2, 3, 255]], (4, 2, 1)))
    splats = read_splats(extract_files(sog_members, tmp_path / "scene"))
    assert tmp_path / "scene/ids.webp" in stored_files(tmp_path / "scene")
    np.testing.assert_allclose(splats.quats[:2], [[1, 0, 0, 0], [0, 0, 1, 0]], atol=1e-6)
    np.testing.assert_allclose(splats.opacities[:2], [0.25, 1], atol=2e-6)

    changed_splats = replace(splats, sh_dc=generate_scene(16).sh_dc, quats=generate_scene(16).quats)
    assert_close(
        write_and_read(changed_splats, tmp_path / "out.sog"), changed_splats, TOLERANCES[".sog"] | {"quats": 0.011}
    )
    output_members = read_members(tmp_path / "out.sog")
    meta = json.loads(output_members["meta.json"])
    assert (meta["version"], meta["opacity"]) == (3, {"max": 1.5625})
    assert output_members[meta["blind"][0]["files"][0]] == sog_members["ids.webp"]


def test_png_textures_are_decoded_and_keep_their_suffix(sog_members, tmp_path):
    meta = json.dumps(sog_members.pop("meta.json")).replace(".webp", ".png")
    textures = {name.replace(".webp", ".png"): Image.open(BytesIO(data)) for name, data in sog_members.items()}
    png_files = {name: encode_image(image.convert("RGBA"), "PNG") for name, image in textures.items()}
    splats = read_splats(write_zip(tmp_path / "png.sog", png_files | {"meta.json": meta}))
    assert_equal(splats, read_splats(tmp_path / "clean.sog"))
    assert_close(
        write_and_read(perturb_carriers(splats), tmp_path / "out.sog"), perturb_carriers(splats), TOLERANCES[".sog"]
    )
    assert read_members(tmp_path / "out.sog")["quats.png"] == png_files["quats.png"]


def test_null_in_a_codebook_is_minus_infinity(sog_members, tmp_path):
    sog_members["meta.json"]["scales"]["codebook"][0] = None
    assert np.sum(read_splats(write_zip(tmp_path / "a.sog", sog_members)).log_scales < -12) == 1


@pytest.mark.parametrize("name", ["../outside.webp", "{}/outside.webp", "link.webp"])
def test_texture_outside_the_directory_is_rejected(name, sog_members, tmp_path):
    (tmp_path / "outside.webp").write_bytes(sog_members["scales.webp"])
    sog_members["meta.json"]["scales"]["files"] = [name.format(tmp_path)]
    directory = extract_files(sog_members, tmp_path / "scene")
    (directory / "link.webp").symlink_to(tmp_path / "outside.webp")
    assert_unreadable(directory, "outside the scene's directory")
    with pytest.raises(ProtectError, match="outside the scene's directory"):
        stored_files(directory)


@pytest.mark.parametrize(
    ("meta_overrides", "cause"),
    [
        ({"count": 10**9}, "more than the limit"),
        ({"count": 40_000_000}, "declares 40,000,000 Gaussians.*has 16 pixels"),
        ({"count": 0}, "no Gaussians"),
        ({"count": "many"}, "must be an integer"),
        ({"version": 4}, "version 4"),
        ({"quats": None}, "files of 'quats'"),
        ({"quats": {"files": ["missing.webp"]}}, "missing.webp"),
        ({"quats": {"files": ["meta.json"]}}, "not a WebP"),
        ({"sh0": {"files": ["sh0.webp"]}}, "lacks 'codebook'"),
        ({"padding": " " * (3 << 20)}, "meta.json.*more than the limit"),
    ],
    ids=range(10),
)
def test_invalid_meta_json_is_rejected(meta_overrides, cause, sog_members, tmp_path):
    sog_members["meta.json"] |= meta_overrides
    assert_unreadable(write_zip(tmp_path / "a.sog", sog_members), cause)
    assert_unreadable(extract_files(sog_members, tmp_path / "scene"), cause)


def test_decompression_bombs_are_rejected(sog_members, tmp_path):
    path = tmp_path / "a.sog"
    assert_unreadable(write_zip(path, sog_members | {"quats.webp": bytes(8 << 20)}), "quats.webp.*more than the limit")
    assert_unreadable(write_zip(path, sog_members, zipfile.ZIP_BZIP2), "other than deflate")
    # A lossless WebP stores its width and height, minus one, in 14 bits each.
    for side in (2000, 16000):
        oversized_texture = (
            sog_members["scales.webp"][:21] + struct.pack("<I", side << 14 | side) + sog_members["scales.webp"][25:]
        )
        assert_unreadable(
            write_zip(path, sog_members | {"scales.webp": oversized_texture}), "scales.webp' is over the limit"
        )


@given(
    arrays(
        np.float32, st.tuples(st.integers(1, 400), st.just(3)), elements=st.floats(-30, 30, width=32), fill=st.nothing()
    )
)
def test_codebook_is_ascending_with_bounded_error(values):
    codebook, labels = fit_scalar_codebook(values)
    assert len(codebook) == 256
    assert (np.diff(codebook) >= 0).all()
    assert np.abs(codebook[labels] - values).max() <= 1.51 * float(np.ptp(values)) / 255 + 1e-6


def test_codebook_resolution_follows_density_and_skips_empty_intervals():
    values = np.random.default_rng(0).normal(-5, 1.5, (30_000, 3)).astype(np.float32)
    values[0] = -30, 20, 25
    codebook, labels = fit_scalar_codebook(values)
    errors = np.abs(codebook[labels] - values)
    assert errors[np.abs(values + 5) < 1.5].max() < 0.018
    assert errors.max() < 0.05
    lattice = np.rint(values / 0.07) * 0.07
    codebook, labels = fit_scalar_codebook(lattice)
    np.testing.assert_array_equal(codebook[labels], lattice)


def test_palette_recovers_clusters_from_more_rows_than_entries():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2000, 3, 3)).astype(np.float32)[rng.integers(2000, size=PALETTE_SIZE + 5000)]
    vectors[:20_000] = 0
    palette, labels = fit_vector_palette(vectors)
    assert len(palette) <= PALETTE_SIZE
    assert np.sqrt(np.mean((palette[labels] - vectors) ** 2)) < 0.02
