"""Generated scenes and assertions that the format tests share."""

import json
import zipfile
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import FIELDS, Splats

_SPZ_TOLERANCES = dict(means=1e-5, log_scales=0.0313, quats=3e-3, opacity_logits=2e-3, sh_dc=0.0131, sh_rest=4e-3)
TOLERANCES = {
    ".ply": dict.fromkeys(FIELDS, 0),
    ".compressed.ply": dict(means=1e-3, log_scales=2e-3, quats=3e-3, opacity_logits=2e-3, sh_dc=7e-3, sh_rest=0.016),
    ".spz": _SPZ_TOLERANCES,
    ".splat": dict(means=0, log_scales=1e-6, quats=0.012, opacity_logits=2e-3, sh_dc=7e-3),
    ".sog": dict(means=3e-5, log_scales=8e-3, quats=0.01, opacity_logits=2e-3, sh_dc=8e-3, sh_rest=5e-3),
    ".glb": dict.fromkeys(FIELDS, 2e-6),
    ".gltf": dict.fromkeys(FIELDS, 2e-6),
    ".spz.glb": _SPZ_TOLERANCES,
}
"""Half a quantization step of each format, for `generate_scene`. Opacity is compared after the sigmoid."""
SUFFIXES = list(TOLERANCES)
QUANTIZED_SUFFIXES = [".compressed.ply", ".spz", ".splat", ".sog"]


def generate_scene(row_count=600, degree=1, seed=0):
    rng = np.random.default_rng(seed)
    arrays = (
        rng.uniform(-1, 1, (row_count, 3)),
        rng.uniform(-5, -2, (row_count, 3)),
        rng.normal(size=(row_count, 4)),
        rng.normal(0, 2, row_count),
        rng.uniform(-1.5, 1.5, (row_count, 3)),
        rng.uniform(-0.9, 0.9, (row_count, (degree + 1) ** 2 - 1, 3)),
    )
    return Splats(*(array.astype(np.float32) for array in arrays))


def perturb_carriers(splats):
    """Add noise to the fields that a watermark modifies."""
    rng = np.random.default_rng(1)
    fields = ("log_scales", "sh_dc", "opacity_logits")
    noise = {field: rng.uniform(-0.1, 0.1, getattr(splats, field).shape).astype(np.float32) for field in fields}
    return replace(splats, **{field: getattr(splats, field) + noise[field] for field in fields})


def write_and_read(splats, path):
    write_splats(splats, path)
    return read_splats(path)


def assert_equal(actual, expected, fields=FIELDS):
    for field in fields:
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), err_msg=field)


def assert_close(actual, expected, tolerances, factor=1):
    for field, tolerance in tolerances.items():
        attribute = "unclamped_opacities" if field == "opacity_logits" else field
        x, y = getattr(actual, attribute), getattr(expected, attribute)
        if field == "quats":
            x, y = (quats / np.linalg.norm(quats, axis=1, keepdims=True) for quats in (x, y))
            y = y * np.sign((x * y).sum(axis=1, keepdims=True))
        np.testing.assert_allclose(x, y, rtol=0, atol=factor * tolerance, err_msg=field)


def assert_unreadable(path, cause):
    with pytest.raises(UnreadableFileError, match=cause) as exc_info:
        read_splats(path)
    assert str(exc_info.value).startswith((f"cannot read {path}: ", f"cannot read {path.parent}: "))
    assert str(exc_info.value).isprintable()


def get_properties(splats):
    """Return the PLY properties of `splats` by name."""
    groups = {
        "f_dc": splats.sh_dc.T,
        "f_rest": [splats.sh_rest[:, k, channel] for channel in range(3) for k in range(splats.sh_rest.shape[1])],
        "scale": splats.log_scales.T,
        "rot": splats.quats.T,
    }
    indexed_columns = {
        f"{group}_{index}": column for group, columns in groups.items() for index, column in enumerate(columns)
    }
    return dict(zip("xyz", splats.means.T, strict=True)) | {"opacity": splats.opacity_logits} | indexed_columns


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_directory(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in sorted(directory.rglob("*.*"))}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, json.dumps(data) if isinstance(data, dict) else data)
    return path


def encode_image(pixels, image_format="WEBP"):
    file = BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, image_format, lossless=True, exact=True, method=0)
    return file.getvalue()
