"""NeRFs of procedural rooms, trained on renders with the desk's nerfacto config."""

import copy
import itertools

import numpy as np
from PIL import Image

from benchmarks.nerf.commands import get_base_run
from nerfstudio_protect.aegis.detector.synthetic_rooms import generate_room
from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.demo.sample_scene import write_transforms
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.studio.runs import read_config

POINT_SPACING = 0.006
VIEW_COUNT, IMAGE_SIZE = 80, 192
STEP_COUNT, RAYS_PER_STEP, LEARNING_RATE = 1500, 1024, 0.007
MIN_ROOM_WIDTH = 1.6
"""In a narrower room the cameras cannot surround the table, and the NeRF does not converge."""


def sample_cameras(room, rng):
    """Return cameras above the table and inside the room that face the table."""
    cameras, clearance_offsets = [], 0.1 * np.vstack([np.eye(3), -np.eye(3)])
    while len(cameras) < VIEW_COUNT:
        direction = rng.normal(size=3)
        direction /= np.linalg.norm(direction)
        position = room.table_center + direction * rng.uniform(0.8, 1.1)
        if 0.2 < direction[2] < 0.9 and not room.is_outside(position + clearance_offsets).any():
            target = room.table_center + rng.normal(0, 0.1, 3)
            cameras.append(Camera.look_at(position, target, np.eye(3)[2], IMAGE_SIZE, 60))
    return cameras


def train_room_nerf(directory, seed, scans):
    """Return the config.yml of the NeRF of one room, and the transforms.json with its ground-truth boxes."""
    data_directory = directory / "dataset"
    config = copy.deepcopy(read_config(get_base_run("desk")))
    config.output_dir, config.experiment_name = directory, "room"
    parser = config.pipeline.datamanager.dataparser
    parser.data, parser.auto_scale_poses = data_directory.resolve(), False
    parser.center_method = parser.orientation_method = "none"
    rng = np.random.default_rng(seed)
    rooms = (generate_room(rng, POINT_SPACING, scans, candidate_count=12) for _ in itertools.count())
    room = next(room for room in rooms if np.diff(room.bounds, axis=0)[0, :2].min() > MIN_ROOM_WIDTH)
    splats, cameras = room.surface.to_splats(POINT_SPACING), sample_cameras(room, rng)
    (data_directory / "images").mkdir(parents=True)
    for index, camera in enumerate(cameras):
        Image.fromarray(composite_to_uint8(render(splats, camera), 0.5)).save(data_directory / f"images/{index:03}.png")
    write_transforms(data_directory, cameras, objects=[{"bound_box": box.reshape(2, 3).tolist()} for box in room.boxes])
    return train_nerfacto(config, STEP_COUNT, RAYS_PER_STEP, LEARNING_RATE), data_directory / "transforms.json"
