"""The benchmark's originals, their marked copies, and the cameras from which an attacker views them."""

import functools
import json
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import get_data_directory
from nerfstudio_protect.splats.cameras import ViewSelector, read_cameras
from nerfstudio_protect.splats.formats import read_splats, stored_files, write_splats
from nerfstudio_protect.utils.images import read_image
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.radiance.detection import Original
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.seeds import derive_seeds

TUNING_OBJECTS = {"donut": "donut.ply", "massa": "massa.sog", "angel-kneeling": "angel-kneeling.sog"}
TEST_OBJECTS = {
    "angel-with-candlestick": "angel-with-candlestick.sog",
    "guitar": "guitar.compressed.ply",
    "narcissus": "narcissus.sog",
    "playbot": "playbot",
    "st-peter": "st-peter.sog",
    "tarot": "tarot.splat",
}
WITH_CAMERAS = "+cameras"
"""Suffix of a room whose transforms.json is given to the detector."""
ROOMS = ("desk", "bedroom", f"desk{WITH_CAMERAS}", f"bedroom{WITH_CAMERAS}")
KEY = Key(bytes(range(32)))
BUYER_COUNT = 1000
PAYLOAD = 7
"""The buyer whose copy is attacked. Payloads run from 0 to `BUYER_COUNT` - 1."""


class Scene:
    """One original. A room is trained from its dataset on first use, and stored in `output_directory`."""

    def __init__(self, name, output_directory):
        self.name, self.has_cameras = name.removesuffix(WITH_CAMERAS), name.endswith(WITH_CAMERAS)
        self.output_directory, self.is_room = output_directory, self.name in ROOMS

    @functools.cached_property
    def path(self):
        if not self.is_room:
            return get_data_directory() / "splats" / (TUNING_OBJECTS | TEST_OBJECTS)[self.name]
        if not (path := self.output_directory / f"{self.name}.ply").exists():
            write_splats(self._train_room(), path)
        return path

    @functools.cached_property
    def splats(self):
        return read_splats(self.path)

    @functools.cached_property
    def original(self):
        cameras = read_cameras(self.transforms_path) if self.has_cameras else ()
        return Original(compute_sha256(stored_files(self.path)), lambda: self.splats, cameras)

    @functools.cached_property
    def copy(self):
        return self.mark_copy(PAYLOAD)

    @functools.cached_property
    def selector(self):
        return ViewSelector(self.splats, 800)

    @property
    def transforms_path(self):
        return get_data_directory() / "scenes" / self.name / "transforms.json"

    def mark_copy(self, payload):
        """Add both layers, in the order of `embed`."""
        seed = derive_seeds(KEY, [payload])
        return mark_splats(add_radiance_mark(self.splats, self.original.sha256, seed), KEY, payload)

    def sample_cameras(self, count, size, rng):
        """Return views of an object from all directions, or perturbed dataset cameras of a room."""
        if not self.is_room:
            return [camera.resize(size) for camera in self.selector.generate_exterior_views(count, rng)]
        dataset_cameras = read_cameras(self.transforms_path, size)
        sigma = 0.05 * np.std([camera.position for camera in dataset_cameras], axis=0).mean()
        return [
            replace(
                camera,
                position=camera.position + rng.normal(0, sigma, 3),
                rotation=Rotation.from_rotvec(rng.normal(0, 0.04, 3)).as_matrix() @ camera.rotation,
            )
            for camera in rng.choice(dataset_cameras, count)
        ]

    def _train_room(self):
        import torch

        from benchmarks.radiance import splat_training as training

        rng, cameras = np.random.default_rng(0), read_cameras(self.transforms_path)
        views = []
        for camera, frame in zip(cameras, json.loads(self.transforms_path.read_text())["frames"], strict=True):
            rgb = read_image(self.transforms_path.parent / frame["file_path"]) / np.float32(255)
            rgba = np.dstack([rgb, np.ones_like(rgb[..., 0])])
            views.append(training.TrainingView(camera, torch.tensor(rgba, device=training.DEVICE)))
        return training.train_from_random_start(views, rng)
