"""Procedural rooms with objects on a table, in nerfstudio's normalized coordinates of about [-1, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from nerfstudio_protect.aegis.detector.synthetic_objects import ObjectGenerator, Points, Surface, concatenate_surfaces

OBJECT_SIZE_RANGE = (0.1, 0.4)
MIN_OBJECT_GAP = 0.005


@dataclass(frozen=True)
class Room:
    surface: Surface
    boxes: Float[np.ndarray, "objects 6"]
    """The axis-aligned bounds of each object's rotated box. Furniture, walls and the floor have none."""
    table_center: Float[np.ndarray, "3"]
    """Center of the table's top face."""
    bounds: Float[np.ndarray, "2 3"]
    """Minimum and maximum corner of the room before `rotation`."""
    rotation: Float[np.ndarray, "3"]
    """xyz Euler angles."""

    def is_outside(self, points: Points) -> Bool[np.ndarray, " n"]:
        local_points = points @ Rotation.from_euler("xyz", self.rotation).as_matrix().astype(points.dtype)
        return ((local_points < self.bounds[0]) | (local_points > self.bounds[1])).any(axis=1)


def generate_room(rng: Generator, spacing: float, scans: Sequence[Surface] = (), candidate_count: int = 40) -> Room:
    """Generate a random room.

    Args:
        rng: Source of randomness.
        spacing: Mean distance between surface points.
        scans: Scanned objects to use in addition to the procedural ones.
        candidate_count: Number of objects to sample. An object that collides with an earlier one is rejected.
    """
    generator = ObjectGenerator(rng, spacing, scans)
    center = rng.uniform([-0.2, -0.2, -0.5], [0.2, 0.2, 0.0])
    table_size = rng.uniform([0.8, 0.4], [1.6, 1.1])
    floor_z = center[2] - rng.uniform(0.2, 0.7)
    margins = rng.uniform(0, 1, (2, 2)) ** 2
    minimum, maximum = center[:2] - table_size / 2 - margins[0], center[:2] + table_size / 2 + margins[1]
    bounds = np.array([[*minimum, floor_z], [*maximum, 1.2]])
    yaw = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else np.pi / 2 * rng.integers(4)
    rotation = np.array([*rng.normal(0, 0.04, 2), yaw])

    objects: list[Surface] = []
    occupied_boxes, boxes = np.empty((0, 6)), []
    for _ in range(candidate_count):
        candidate = generator.generate_object(float(np.exp(rng.uniform(*np.log(OBJECT_SIZE_RANGE)))))
        orientation = (0, 0, rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else 0)
        position = center + np.append(rng.uniform(-1, 1, 2) * (table_size / 2 - candidate.box[3:5].max()).clip(0), 0)
        corners = candidate.get_box_corners().apply_transform(position, orientation)
        candidate = candidate.apply_transform(position, orientation)
        box = candidate.box
        is_separated = (box[:2] > occupied_boxes[:, 3:5] + MIN_OBJECT_GAP) | (
            box[3:5] < occupied_boxes[:, :2] - MIN_OBJECT_GAP
        )
        if is_separated.any(axis=1).all():
            objects.append(candidate.apply_transform(rotation=rotation))
            boxes.append(corners.apply_transform(rotation=rotation).box)
            occupied_boxes = np.vstack([occupied_boxes, box])
    parts = [*_generate_table(generator, center, table_size, floor_z), *_generate_walls(generator, bounds)]
    for _ in range(rng.integers(3)):  # Other furniture, which has no ground-truth box.
        size, height = rng.uniform(0.35, 0.6, 2), rng.uniform(0.15, 0.6)
        direction = rng.permutation(np.array([rng.choice([-1.2, 1.2]), rng.uniform(-1, 1)]))
        position = center[:2] + direction * (table_size + size) / 2
        parts += _generate_table(generator, np.append(position, floor_z + height), size, floor_z)
    furniture = concatenate_surfaces(parts).apply_transform(rotation=rotation)
    center = Rotation.from_euler("xyz", rotation).apply(center)
    return Room(concatenate_surfaces([furniture, *objects]), np.array(boxes), center, bounds, rotation)


def _generate_table(generator: ObjectGenerator, center: np.ndarray, size: np.ndarray, floor_z: float) -> list[Surface]:
    """Return a top on four legs or on two panels, or a solid block. `center` is that of the top face."""
    rng, height = generator.rng, center[2] - floor_z
    thickness = height if rng.random() < 0.2 else rng.uniform(0.02, 0.15)
    top = generator.generate_cuboid([*size, thickness]).apply_transform(center - [0, 0, thickness])
    leg_size = rng.uniform(0.03, 0.1, 2) if rng.random() < 0.5 else np.array([rng.uniform(0.03, 0.35), size[1]])
    offsets = {tuple((np.array(corner) - 0.5) * (size - leg_size)) for corner in np.ndindex(2, 2)}
    leg = generator.generate_cuboid([*leg_size, max(0.01, height - thickness)])
    return [top, *(leg.apply_transform(center + np.append(offset, -height)) for offset in sorted(offsets))]


def _generate_walls(generator: ObjectGenerator, bounds: np.ndarray) -> list[Surface]:
    """Return the floor and the four walls."""
    (width, depth, height), center = bounds[1] - bounds[0], bounds.mean(axis=0)
    floor = generator.generate_cuboid([width, depth, 1e-3], top_only=True)
    parts = [floor.apply_transform([*center[:2], bounds[0, 2]])]
    for axis, corner in np.ndindex(2, 2):
        size, rotation = ([height, depth], (0, np.pi / 2, 0)) if axis == 0 else ([width, height], (np.pi / 2, 0, 0))
        position = np.where(np.arange(3) == axis, bounds[corner], center)
        parts.append(generator.generate_cuboid([*size, 1e-3], top_only=True).apply_transform(position, rotation))
    return parts
