"""Seeded mutation tests: any input is either decoded or raises UnreadableFileError, in bounded memory."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import FIELDS
from tests.formats import writers
from tests.formats.scenes import SUFFIXES, assert_unreadable, generate_scene, get_properties, read_members, write_zip

pytestmark = pytest.mark.filterwarnings("error")

MUTATION_COUNT = 60
MAX_PEAK_BYTES = 32 << 20
SINGLE_FILES = [
    *(f"a{suffix}" for suffix in SUFFIXES),
    *("ascii.ply", "gzip.spz", "lod.spz", "a.ckpt", "a.ksplat", "a.zip", "a.unitypackage", "a.ply.gz"),
]
OTHER_FILES = [
    *("a.csv", "a.tar", "a.html", "streamed/lod-meta.json", "lcc2/meta.lcc2"),
    *("lcc/meta.lcc", "lcc/index.bin", "lcc/data.bin"),
]
JSON_VALUES = [None, -1, 0, 1, 2**31, 10**30, 0.5, "", "../a", [], {}, [[]], True]


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    corpus_directory, splats = tmp_path_factory.mktemp("mutations"), generate_scene(9)
    for suffix in SUFFIXES:
        write_splats(splats, corpus_directory / f"a{suffix}")
    writers.write_ply(
        corpus_directory / "ascii.ply", get_properties(splats), before=[("face", writers.FACES)], text=True
    )
    writers.write_checkpoint(corpus_directory / "a.ckpt", writers.create_parameters(splats))
    writers.write_lod_spz(corpus_directory / "lod.spz", splats)
    writers.write_ksplat(corpus_directory / "a.ksplat", splats)
    writers.write_csv(corpus_directory / "a.csv", splats)
    writers.write_streamed_sog(corpus_directory / "streamed", [splats, splats])
    writers.write_lcc(corpus_directory / "lcc", [generate_scene(9, degree=3)] * 2)
    writers.write_lcc2(corpus_directory / "lcc2", [splats, splats], ".spz")
    ply = (corpus_directory / "a.ply").read_bytes()
    write_zip(corpus_directory / "a.zip", {"scene/a.ply": ply})
    contents = {
        "gzip.spz": writers.encode_spz_gaussian(3),
        "a.ply.gz": gzip.compress(ply),
        "a.tar": writers.encode_tar({"a.ply": ply}).rstrip(b"\0") + bytes(512),
        "a.unitypackage": writers.encode_unity_package({"Assets/a.ply": ply}),
        "a.html": writers.encode_page(ply),
    }
    for name, data in contents.items():
        (corpus_directory / name).write_bytes(data)
    return corpus_directory


def mutate_bytes(data, rng):
    """Overwrite, insert or delete a few bytes, mostly at or next to nonzero bytes, so that padding is not sampled."""
    offsets = np.flatnonzero(np.frombuffer(data, "u1"))
    for offset in rng.choice(offsets, rng.integers(1, 4)) + rng.integers(4):
        replacement = rng.bytes(rng.integers(5))
        data = data[:offset] + replacement + data[offset + rng.choice([len(replacement)] * 4 + [0, 2]) :]
    return data


def mutate_json(document, rng):
    """Replace one value at a random depth of `document`, and return the document."""
    node = document
    while True:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key = keys[rng.integers(len(keys))]
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9):
            node[key] = JSON_VALUES[rng.integers(len(JSON_VALUES))]
            return document
        node = node[key]


def mutate_file(path, data, rng):
    """Write a mutation of `data` to `path`. Half of the mutations keep the checksums and syntax valid."""
    path.unlink()
    if rng.random() < 0.5:
        path.write_bytes(mutate_bytes(data, rng))
    elif data.startswith(b"{"):
        path.write_text(json.dumps(mutate_json(json.loads(data), rng)))
    elif data.startswith(b"glTF"):
        document, binary = writers.split_glb(data)
        path.write_bytes(writers.join_glb(mutate_json(document, rng), binary))
    elif data.startswith(b"\x1f\x8b"):
        path.write_bytes(gzip.compress(mutate_bytes(gzip.decompress(data), rng), 1))
    elif data.startswith(b"PK"):
        path.write_bytes(data)
        members = read_members(path)
        name = "a/data.pkl" if path.suffix == ".ckpt" else list(members)[rng.integers(len(members))]
        write_zip(path, members | {name: mutate_bytes(members[name], rng)})
    else:
        path.write_bytes(mutate_bytes(data, rng))


@pytest.mark.parametrize("name", SINGLE_FILES + OTHER_FILES)
def test_mutated_file_is_decoded_or_raises_unreadable_file_error(name, corpus_directory):
    path, rng = corpus_directory / name, np.random.default_rng(0)
    data, scene_path, error_count = path.read_bytes(), corpus_directory / name.partition("/")[0], 0
    assert len(read_splats(scene_path))
    tracemalloc.start()
    try:
        for _ in range(MUTATION_COUNT):
            mutate_file(path, data, rng)
            try:
                splats = read_splats(scene_path)
                assert {len(getattr(splats, field)) for field in FIELDS} == {len(splats)} != {0}
            except UnreadableFileError as error:
                assert str(error).isprintable()
                error_count += 1
        assert tracemalloc.get_traced_memory()[1] < MAX_PEAK_BYTES
    finally:
        tracemalloc.stop()
        path.unlink()
        path.write_bytes(data)
    assert error_count


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_truncated_and_empty_files_are_rejected(name, corpus_directory):
    path, data = corpus_directory / f"truncated-{name}", (corpus_directory / name).read_bytes()
    for length in (len(data) // 3 + 1, len(data) * 3 // 4, len(data) - (40 if name == "ascii.ply" else 1)):
        path.write_bytes(data[:length])
        assert_unreadable(path, "truncated")
    path.write_bytes(b"")
    assert_unreadable(path, "empty")
