"""Procedural objects, as colored surface points. The up axis is +z, and an object's base is centered on the origin."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc

Points = Float[np.ndarray, "n 3"]
Vector3 = Sequence[float] | Float[np.ndarray, "3"]

MIN_SCAN_POINTS, MAX_SCAN_POINTS = 100, 12_000
MIN_SCAN_OPACITY = 0.3


@dataclass(frozen=True)
class Surface:
    """A colored point cloud."""

    points: Points
    colors: Points

    @property
    def box(self) -> Float[np.ndarray, "6"]:
        return np.concatenate([self.points.min(axis=0), self.points.max(axis=0)])

    def get_box_corners(self) -> "Surface":
        """Return the corners of `box` as a surface, so that the same transforms can be applied to them."""
        corners = np.array(list(itertools.product(*self.box.reshape(2, 3).T)))
        return Surface(corners, corners)

    def apply_transform(
        self, translation: Vector3 = (0, 0, 0), rotation: Vector3 = (0, 0, 0), scale: float = 1.0
    ) -> "Surface":
        """Return a copy that is scaled, rotated by the xyz Euler angles `rotation`, and then translated."""
        matrix = scale * Rotation.from_euler("xyz", rotation).as_matrix().T
        return Surface(self.points @ matrix + translation, self.colors)

    def center_base(self) -> "Surface":
        """Return a copy with the center of the bottom face of `box` at the origin."""
        minimum, maximum = self.box.reshape(2, 3)
        return self.apply_transform([*(-(minimum + maximum)[:2] / 2), -minimum[2]])

    def to_splats(self, spacing: float) -> Splats:
        """Return one opaque, isotropic Gaussian per point, for points at a mean distance of `spacing`."""
        point_count = len(self.points)
        return Splats(
            means=self.points.astype(np.float32),
            log_scales=np.full((point_count, 3), np.log(0.75 * spacing), np.float32),
            quats=np.tile(np.array([1, 0, 0, 0], np.float32), (point_count, 1)),
            opacity_logits=np.full(point_count, 4, np.float32),
            sh_dc=colors_to_sh_dc(self.colors),
            sh_rest=np.zeros((point_count, 0, 3), np.float32),
        )


def concatenate_surfaces(parts: Sequence[Surface]) -> Surface:
    """Return one surface with the points of all `parts`."""
    return Surface(np.concatenate([part.points for part in parts]), np.concatenate([part.colors for part in parts]))


def extract_surface(splats: Splats) -> Surface:
    """Convert a scanned object with -y up to a surface with a longest side of 1, without outliers.

    Raises:
        InvalidArgumentError: `splats` has too few opaque Gaussians.
    """
    splats = splats.take(splats.get_finite_mask() & (splats.opacities > MIN_SCAN_OPACITY))
    if len(splats) < MIN_SCAN_POINTS:
        raise InvalidArgumentError(
            f"an object needs {MIN_SCAN_POINTS} Gaussians with opacity above {MIN_SCAN_OPACITY}, got {len(splats)}"
        )
    minimum, maximum = np.quantile(splats.means, [0.005, 0.995], axis=0)
    inliers = np.flatnonzero(((splats.means >= minimum) & (splats.means <= maximum)).all(axis=1))
    splats = splats.take(np.random.default_rng(0).permutation(inliers)[:MAX_SCAN_POINTS])
    surface, scale = Surface(splats.means, splats.colors.clip(0, 1)), 1 / float((maximum - minimum).max())
    return surface.apply_transform(rotation=(-np.pi / 2, 0, 0), scale=scale).center_base()


class ObjectGenerator:
    """Generates random objects with a mean distance of about `spacing` between points. `scans` are one more kind."""

    def __init__(self, rng: Generator, spacing: float, scans: Sequence[Surface] = ()) -> None:
        self.rng, self.spacing, self.scans = rng, spacing, scans

    def generate_object(self, size: float) -> Surface:
        """Return an object of a random kind, with a longest side of about `size`."""
        generators: list[Callable[[float], Surface]] = [
            self._generate_slab,
            self._generate_block,
            *[self._generate_vessel] * 2,
            self._generate_hinged_object,
            self._generate_plant,
            self._generate_stack,
            *[self._sample_scan] * (2 if self.scans else 0),
        ]
        return generators[self.rng.integers(len(generators))](size).center_base()

    def generate_cuboid(self, extents: Vector3, top_only: bool = False) -> Surface:
        """Return the six faces of a cuboid, or only its top face."""
        faces = []
        for axis, coordinate in [(2, 1)] if top_only else np.ndindex(3, 2):
            face = self.rng.random((self._get_point_count(np.prod(extents) / extents[axis]), 3))
            face[:, axis] = coordinate
            faces.append(face)
        return self._apply_texture((np.concatenate(faces) - [0.5, 0.5, 0]) * extents)

    def _generate_slab(self, size: float) -> Surface:
        return self.generate_cuboid([size, size * self.rng.uniform(0.5, 1), self.rng.uniform(0.025, 0.03 + size / 5)])

    def _generate_block(self, size: float) -> Surface:
        return self.generate_cuboid(0.8 * size * self.rng.permutation([1, *self.rng.uniform(0.3, 1, 2)]))

    def _generate_revolution(self, radii: Sequence[float] | np.ndarray, height: float) -> Surface:
        """Return a surface of revolution whose `radii` are evenly spaced along `height`."""
        point_count = self._get_point_count(2 * np.pi * np.mean(radii) * (height + np.abs(np.diff(radii)).sum()))
        fractions, angles = self.rng.random(point_count), self.rng.uniform(0, 2 * np.pi, point_count)
        radius = np.interp(fractions, np.linspace(0, 1, len(radii)), radii)
        points = np.column_stack([radius * np.cos(angles), radius * np.sin(angles), fractions * height])
        return self._apply_texture(points)

    def _generate_ellipsoid(self, radii: Vector3) -> Surface:
        directions = self.rng.normal(size=(self._get_point_count(4 * np.pi * np.mean(radii) ** 2), 3))
        return self._apply_texture(directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii)

    def _generate_tube(self, polyline: Points, radius: float) -> Surface:
        length = float(np.linalg.norm(np.diff(polyline, axis=0), axis=1).sum())
        parameters = self.rng.uniform(0, len(polyline) - 1, self._get_point_count(2 * np.pi * radius * length))
        centers = np.column_stack([np.interp(parameters, np.arange(len(polyline)), values) for values in polyline.T])
        return self._apply_texture(centers + self.rng.normal(0, radius / 2, centers.shape))

    def _generate_vessel(self, size: float) -> Surface:
        width, height = 0.8 * size * self.rng.permutation([1, self.rng.uniform(0.4, 1)])
        radii = self.rng.uniform(0.55, 1, self.rng.integers(2, 5)) * width / 2
        parts = [self._generate_revolution(radii, height)]
        if self.rng.random() < 0.3:
            parts.append(self._generate_revolution([radii[-1], 0], height / 10).apply_transform((0, 0, height)))
        if self.rng.random() < 0.4:
            angles = np.linspace(0, np.pi, 7)
            handle = [radii.mean() + np.sin(angles) * width / 4, 0 * angles, (1.5 + np.cos(angles)) * height / 3]
            parts.append(self._generate_tube(np.column_stack(handle), 0.006))
        return concatenate_surfaces(parts)

    def _generate_hinged_object(self, size: float) -> Surface:
        """Return two slabs that are joined along one edge, such as a laptop."""
        depth, height = size * self.rng.uniform(0.45, 0.85, 2)
        base = self.generate_cuboid([size, depth, self.rng.uniform(0.005, 0.03)])
        lid = self.generate_cuboid([size, self.rng.uniform(0.005, 0.02), height])
        return concatenate_surfaces([base, lid.apply_transform((0, depth / 2, 0), (self.rng.uniform(-0.6, 0.2), 0, 0))])

    def _generate_plant(self, size: float) -> Surface:
        pot_height = self.rng.uniform(0.2, 0.45) * size
        parts = [self._generate_revolution(np.sort(self.rng.uniform(0.35, 0.65, 2)) * pot_height, pot_height)]
        for _ in range(self.rng.integers(1, 6)):
            tip = size * self.rng.uniform([-0.25, -0.25, 0.5], [0.25, 0.25, 0.9])
            parts.append(self._generate_tube(np.array([[0, 0, pot_height], tip]), 0.004))
            parts.append(self._generate_ellipsoid(size * self.rng.uniform(0.03, 0.18, 3)).apply_transform(tip))
        return concatenate_surfaces(parts)

    def _generate_stack(self, size: float) -> Surface:
        parts, height = [], 0.0
        for _ in range(self.rng.integers(1, 4)):
            part_size = size * self.rng.uniform(0.3, 0.6)
            if self.rng.random() < 0.5:
                part = self._generate_ellipsoid(part_size * self.rng.uniform(0.4, 0.8, 3)).center_base()
            else:
                part = self._generate_block(1.3 * part_size)
            parts.append(part.apply_transform((*self.rng.normal(0, part_size / 6, 2), 0.8 * height)))
            height = parts[-1].box[5]
        return concatenate_surfaces(parts)

    def _sample_scan(self, size: float) -> Surface:
        scan = self.scans[int(self.rng.integers(len(self.scans)))]
        tilt = np.pi / 2 * (self.rng.random() < 0.3)
        return scan.apply_transform(rotation=(tilt, 0, 0), scale=1.2 * size)

    def _get_point_count(self, area: float | np.floating) -> int:
        return 8 + int(area / self.spacing**2)

    def _apply_texture(self, points: Points) -> Surface:
        """Blend two random colors with a sum of four random sinusoids."""
        first_color, second_color = (self._sample_color() for _ in range(2))
        pattern = np.sin(points @ self.rng.normal(0, 25, (3, 4)) + self.rng.uniform(0, 7, 4)).mean(axis=1)
        weights = (0.5 + 1.5 * pattern[:, None]).clip(0, 1) * self.rng.uniform(0.2, 1)
        return Surface(points, first_color + (second_color - first_color) * weights)

    def _sample_color(self) -> Float[np.ndarray, "3"]:
        """Low saturation is more likely than high saturation."""
        return self.rng.random() ** 1.2 * (1 - self.rng.random() * self.rng.random(3))
