"""Views of other scenes, which are the negatives when an image encoder is evaluated by retrieval."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from nerfstudio_protect.aegis.detector.synthetic_objects import ObjectGenerator, Surface
from nerfstudio_protect.aegis.detector.synthetic_rooms import generate_room
from nerfstudio_protect.aegis.rays import ImageUInt8
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.utils.images import is_image_file, read_image

OBJECT_COUNT, ROOM_COUNT = 20, 4
OBJECT_POINT_SPACING, ROOM_POINT_SPACING = 0.003, 0.015
IMAGE_SIZE = 224
Z_UP = np.array([0.0, 0.0, 1.0])


@functools.cache
def render_default_gallery() -> tuple[ImageUInt8, ...]:
    """Render one view each of procedural objects and rooms.

    A larger gallery could only lower an encoder's accuracy, so this one does not overstate protection.
    """
    rng = np.random.default_rng(0)
    generator, images = ObjectGenerator(rng, OBJECT_POINT_SPACING), []
    for _ in range(OBJECT_COUNT):
        surface = generator.generate_object(0.3)
        corners = surface.box.reshape(2, 3)
        offset = float(np.linalg.norm(corners[1] - corners[0])) * np.array([0.7, -1.0, 0.6])
        images.append(_render_surface(surface, OBJECT_POINT_SPACING, corners.mean(axis=0), offset))
    for _ in range(ROOM_COUNT):
        room = generate_room(rng, ROOM_POINT_SPACING)
        images.append(_render_surface(room.surface, ROOM_POINT_SPACING, room.table_center, np.array([0.3, 0.3, 0.6])))
    return tuple(images)


def read_gallery(paths: Sequence[str | Path]) -> list[ImageUInt8]:
    """Read the image files at `paths`, and the images in those that are directories.

    Raises:
        InvalidArgumentError: A directory contains no image.
        UnreadableFileError: A file is not an image.
    """
    images = []
    for path in map(Path, paths):
        files = sorted(filter(is_image_file, path.rglob("*"))) if path.is_dir() else [path]
        if not files:
            raise InvalidArgumentError(f"the gallery directory {path} contains no image")
        images += [torch.tensor(read_image(file)) for file in files]
    return images


def _render_surface(surface: Surface, spacing: float, center: np.ndarray, camera_offset: np.ndarray) -> ImageUInt8:
    camera = Camera.look_at(center + camera_offset, center, Z_UP, IMAGE_SIZE)
    return torch.from_numpy(composite_to_uint8(render(surface.to_splats(spacing), camera)))
