"""One encoder for each format and container, and the file that splat-transform is timed on for comparison."""

import gzip
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nerfstudio_protect.splats.formats import arranged_for, write_splats
from nerfstudio_protect.splats.scene import Splats
from tests.formats import writers


class FormatEncoder(NamedTuple):
    file_name: str
    write_file: Callable[[Path, Splats], object]
    converter_case: str | None = None
    """The name of the nearest format that splat-transform reads, if it does not read this one."""


def write_native_format(path, splats):
    write_splats(arranged_for(splats, path), path)


def split_levels(splats):
    """Return two levels of detail with 80% and 20% of the rows."""
    is_coarse = np.arange(len(splats)) % 5 == 0
    return [splats.take(~is_coarse), splats.take(is_coarse)]


def write_zip(path, splats):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("Assets/scene.ply", writers.encode_splats(splats, ".ply"))


def create_container_writer(suffix, encode):
    return lambda path, splats: path.write_bytes(encode(writers.encode_splats(splats, suffix)))


ENCODERS = {
    "ply": FormatEncoder("scene.ply", write_native_format),
    "compressed-ply": FormatEncoder("scene.compressed.ply", write_native_format),
    "spz": FormatEncoder("scene.spz", write_native_format),
    "splat": FormatEncoder("scene.splat", write_native_format),
    "sog": FormatEncoder("scene.sog", write_native_format),
    "glb": FormatEncoder("scene.glb", write_native_format),
    "gltf": FormatEncoder("scene.gltf", write_native_format, "glb"),
    "spz-glb": FormatEncoder("scene.spz.glb", write_native_format, "spz"),
    "streamed-sog": FormatEncoder(
        "streamed/lod-meta.json", lambda path, splats: writers.write_streamed_sog(path.parent, split_levels(splats))
    ),
    "lod-spz": FormatEncoder("lod.spz", writers.write_lod_spz),
    "ksplat": FormatEncoder("scene.ksplat", writers.write_ksplat),
    "lcc": FormatEncoder("lcc/meta.lcc", lambda path, splats: writers.write_lcc(path.parent, split_levels(splats))),
    "lcc2": FormatEncoder("lcc2/meta.lcc2", lambda path, splats: writers.write_lcc2(path.parent, split_levels(splats))),
    "csv": FormatEncoder("scene.csv", writers.write_csv),
    "html": FormatEncoder("sog.html", create_container_writer(".sog", writers.encode_page), "sog"),
    "gzip": FormatEncoder("scene.ply.gz", create_container_writer(".ply", lambda data: gzip.compress(data, 1)), "ply"),
    "zip": FormatEncoder("ply.zip", write_zip, "ply"),
    "tar": FormatEncoder(
        "spz.tar", create_container_writer(".spz", lambda data: writers.encode_tar({"a": data})), "spz"
    ),
    "unitypackage": FormatEncoder(
        "spz.unitypackage",
        create_container_writer(".spz", lambda data: writers.encode_unity_package({"Assets/scene.bytes": data})),
        "spz",
    ),
    "wrong-suffix": FormatEncoder("spz.bytes", create_container_writer(".spz", bytes), "spz"),
}


def write_with_encoder(directory, name, splats):
    """Write `splats` below `directory` with the encoder `name`, and return the path of the file or index."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / ENCODERS[name].file_name
    ENCODERS[name].write_file(path, splats)
    return path
