"""Scenes, marked copies, parts and conversions that the benchmark cases share."""

import hashlib
import subprocess
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.common import compute_covered_psnr, get_data_directory
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, splat_files, write_splats
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key

COPY_COUNT = 4
VIEW_COUNT = 8
IMAGE_SIZE = 512


def create_seeded_key(label):
    """Return a key that depends only on `label`."""
    return Key(hashlib.sha256(label.encode()).digest())


class MarkedCopy:
    """A scene that is marked with a key and a payload derived from `label`."""

    def __init__(self, original, label):
        self.key = create_seeded_key(label)
        self.payload = self.key.derive_payload(label)
        self.splats = mark_splats(original, self.key, self.payload)

    def find_match(self, suspect, is_payload_known=False):
        """Return the match for this copy, or None. A match for another payload fails the benchmark."""
        matches = find_marks(
            suspect, {self.key: [self.payload] if is_payload_known else []}, blind=not is_payload_known
        )
        assert all(match.payload == self.payload for match in matches), f"expected only payload {self.payload:x}"
        return matches[0] if matches else None

    def is_detected(self, suspect, is_payload_known=False):
        return self.find_match(suspect, is_payload_known) is not None


class BenchmarkScene:
    """A splat file with its marked copies, cameras and reference images, each computed on first use."""

    def __init__(self, path):
        self.name = path.name.split(".")[0]
        self.path = path

    @cached_property
    def original(self):
        splats = read_splats(self.path)
        return splats.take(splats.get_finite_mask())

    @cached_property
    def copies(self):
        return [MarkedCopy(self.original, f"{self.name} {index}") for index in range(COPY_COUNT)]

    @cached_property
    def cameras(self):
        return pick_cameras(self.original, VIEW_COUNT, IMAGE_SIZE)

    @cached_property
    def images(self):
        return [render(self.original, camera) for camera in self.cameras]

    def compute_psnr(self, splats, view_count=VIEW_COUNT):
        return compute_covered_psnr(self.original, splats, self.cameras[:view_count])


def load_benchmark_scenes():
    """Return the scenes in $NS_PROTECT_DATA/splats."""
    return [BenchmarkScene(path) for path in splat_files(get_data_directory() / "splats")]


def take_random_part(splats, row_count, rng):
    """Return the `row_count` nearest neighbors of a random Gaussian."""
    return splats.take(attacks.find_nearest_rows(splats, rng.integers(len(splats)), row_count))


def apply_random_grade(splats, rng):
    """Apply gains between 0.9 and 1.1 and offsets of 0.03 with random signs to the color channels."""
    return attacks.apply_color_grade(splats, rng.uniform(0.9, 1.1, 3), rng.choice([-0.03, 0.03], 3))


def insert_into_host(host, part, rng, is_interleaved=True):
    """Rotate `part`, insert it into `host` at the host's density, and shuffle all rows.

    Unless `is_interleaved`, it replaces the host's Gaussians at that position. Return the scene and the part mask.
    """
    rows = attacks.find_nearest_rows(host, rng.integers(len(host)), len(part))
    host_means = host.means[rows]
    part = attacks.apply_random_transform(part, rng)
    scale = np.linalg.norm(host_means.std(axis=0)) / np.linalg.norm(part.means.std(axis=0))
    translation = host_means.mean(axis=0) - scale * part.means.mean(axis=0)
    part = attacks.apply_similarity_transform(part, attacks.Rotation.identity(), scale, translation)
    if not is_interleaved:
        host = host.take(np.setdiff1d(np.arange(len(host)), rows))
    order = rng.permutation(len(host) + len(part))
    return concatenate_splats([host.drop_sh_rest(), part.drop_sh_rest()]).take(order), order >= len(host)


def create_collage(row_count, sh_degree=0):
    """Concatenate the benchmark scenes repeatedly, each time with a random transform and noise, up to `row_count`."""
    rng, scene_parts = np.random.default_rng(0), []
    originals = [scene.original.drop_sh_rest() for scene in load_benchmark_scenes()]
    while sum(map(len, scene_parts)) < row_count:
        scene_part = attacks.apply_random_transform(originals[len(scene_parts) % len(originals)], rng)
        scene_parts.append(attacks.add_noise(scene_part, 0.02, rng))
    sh_rest = np.broadcast_to(np.float32(0.01), (row_count, (sh_degree + 1) ** 2 - 1, 3))
    return replace(concatenate_splats(scene_parts).take(slice(row_count)), sh_rest=sh_rest)


def get_match_mask(match, row_count):
    """Return the mask of `match.rows`, which is all False if `match` is None."""
    mask = np.zeros(row_count, bool)
    if match:
        mask[match.rows] = True
    return mask


def convert_splats(splats, suffix, *actions):
    """Convert with splat-transform. Higher SH are dropped first, because clustering them for SOG takes minutes."""
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "in.ply"), Path(directory, f"out{suffix}")
        write_splats(splats.drop_sh_rest(), source)
        subprocess.run(["splat-transform", "-q", "-g", "cpu", source, *actions, output], check=True)
        return read_splats(output)
