"""The feature index of an original: SIFT features of rendered views with their 3D points, cached on disk."""

from __future__ import annotations

import hashlib
import logging
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import platformdirs
from jaxtyping import Float, Int

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.cameras import ViewSelector
from nerfstudio_protect.splats.raster.types import Intrinsics
from nerfstudio_protect.splats.render import Camera, Renderer, composite_to_uint8, get_depth
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.watermark.radiance.features import (
    Features,
    compute_similarities,
    count_agreeing_matches,
    extract_features,
    match_features,
)

logger = logging.getLogger(__name__)

INDEX_VERSION = 1
EXTERIOR_VIEW_COUNT = 40
INTERIOR_VIEW_COUNT = 40
LOCAL_VIEW_COUNT = 16
MAX_USER_VIEW_COUNT = 48
FEATURES_PER_VIEW = 320
RANKING_FEATURES_PER_VIEW = 96
RANKING_QUERY_COUNT = 400
MATCHED_VIEW_COUNT = 12
"""Number of the best-ranked views that are matched in full, with and without mirroring."""
MIN_MATCH_COUNT = 5
MIN_VIEW_SIZE, MAX_VIEW_SIZE = 160, 480


class ViewMatch(NamedTuple):
    """Correspondences between a query image and one view of an index."""

    camera: Camera
    """The camera of the view."""
    points: Float[np.ndarray, "n 3"]
    """Matched points in the original's frame."""
    pixels: Float[np.ndarray, "n 2"]
    """Pixel coordinates of `points` in the query image."""

    def flip_horizontally(self) -> ViewMatch:
        """Return the match of the query image reflected about x = 0, with the mirrored view."""
        camera = replace(self.camera, rotation=self.camera.rotation * [[-1], [1], [1]])
        return ViewMatch(camera, self.points, self.pixels * (-1, 1))


@dataclass(frozen=True, eq=False)
class FeatureIndex:
    """Features of many views of one scene. Rows are ordered by view, and by contrast within a view."""

    cameras: list[Camera]
    features: Features
    depths: Float[np.ndarray, " n"]
    view_indices: Int[np.ndarray, " n"]

    def compute_rank_score(self, query: Features) -> int:
        """Estimate the maximum number of matches between `query` and one view, from a subset of the features."""
        ranks = np.arange(len(self.depths)) - np.searchsorted(self.view_indices, self.view_indices)
        rows = np.flatnonzero(ranks < RANKING_FEATURES_PER_VIEW)
        query = query.take_rows(slice(RANKING_QUERY_COUNT))
        return max(int(self._score_views(variant, rows).max()) for variant in (query, query.flip_horizontally()))

    def find_matches(self, query: Features) -> list[ViewMatch]:
        """Return the views that share at least `MIN_MATCH_COUNT` consistent features with `query`, best first."""
        matches = []
        for is_mirrored, variant in ((False, query), (True, query.flip_horizontally())):
            scores = self._score_views(variant, np.arange(len(self.depths)))
            for view_index in np.argsort(-scores, kind="stable")[:MATCHED_VIEW_COUNT]:
                match = self.match_view(variant, view_index)
                matches.append(match.flip_horizontally() if is_mirrored else match)
        matches = [match for match in matches if len(match.points) >= MIN_MATCH_COUNT]
        return sorted(matches, key=lambda match: -len(match.points))

    def match_view(self, query: Features, view_index: int) -> ViewMatch:
        """Return the consistent matches between `query` and one view."""
        rows = np.flatnonzero(self.view_indices == view_index)
        query_rows, view_rows = match_features(query, self.features.take_rows(rows))
        camera, rows = self.cameras[view_index], rows[view_rows]
        points = camera.unproject(_to_xy(self.features.positions[rows]), self.depths[rows])
        return ViewMatch(camera, points, _to_xy(query.positions[query_rows]))

    def _score_views(self, query: Features, rows: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " views"]:
        """Match `query` to its nearest neighbors among `rows`, and return each view's largest consistent set."""
        scores = np.zeros(len(self.cameras), int)
        if len(rows):
            nearest_rows = rows[compute_similarities(query, self.features.take_rows(rows)).argmax(axis=1)]
            views = self.view_indices[nearest_rows]
            np.maximum.at(scores, views, count_agreeing_matches(query, self.features.take_rows(nearest_rows), views))
        return scores


def get_view_size(splats: Splats) -> int:
    """Return an image side at which the Gaussians of `splats` are about one pixel apart."""
    return int(np.clip(2.2 * np.sqrt(len(splats)), MIN_VIEW_SIZE, MAX_VIEW_SIZE))


def sample_cameras(cameras: Sequence[Camera], max_count: int) -> Sequence[Camera]:
    """Return at most `max_count` evenly spaced elements of `cameras`."""
    return cameras[:: len(cameras) // max_count + 1]


def build_index(splats: Splats, user_cameras: Sequence[Camera] = ()) -> FeatureIndex:
    """Render `splats` from selected views and from an evenly spaced subset of `user_cameras`, and index the images."""
    size, rng = get_view_size(splats), np.random.default_rng(0)
    selector = ViewSelector(splats, size)
    cameras = [camera.resize(size) for camera in sample_cameras(user_cameras, MAX_USER_VIEW_COUNT)]
    cameras += selector.generate_exterior_views(EXTERIOR_VIEW_COUNT, rng)
    selected_cameras = selector.select_views(INTERIOR_VIEW_COUNT, rng)
    cameras += [camera for camera in selected_cameras if not selector.is_exterior(camera)]
    cameras += selector.select_local_views(LOCAL_VIEW_COUNT, rng)
    return index_views(Renderer(splats, selector.center), cameras)


def index_views(renderer: Renderer, cameras: list[Camera]) -> FeatureIndex:
    """Render the scene of `renderer` from `cameras`, and index the images."""
    views = [_index_view(renderer, camera) for camera in cameras]
    features = Features(*map(np.concatenate, zip(*(features for features, _ in views), strict=True)))
    view_indices = np.repeat(np.arange(len(views)), [len(depths) for _, depths in views])
    return FeatureIndex(cameras, features, np.concatenate([depths for _, depths in views]), view_indices)


def load_index(sha256: str, load_splats: Callable[[], Splats], user_cameras: Sequence[Camera] = ()) -> FeatureIndex:
    """Return the cached index of the original with hash `sha256`. On a miss, call `load_splats` and build it."""
    digest = hashlib.sha256(bytes.fromhex(sha256) + _pack_cameras(user_cameras).tobytes()).hexdigest()
    path = platformdirs.user_cache_path("nerfstudio-protect") / f"radiance-index-{INDEX_VERSION}" / f"{digest}.npz"
    try:
        with np.load(path) as arrays:
            cameras = list(map(_unpack_camera, arrays["cameras"]))
            features = Features(*(arrays[name] for name in Features._fields))
            return FeatureIndex(cameras, features, arrays["depths"], arrays["view_indices"])
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        index = build_index(load_splats(), user_cameras)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path, overwrite=True) as temp_path:
            columns = index.features._asdict() | {"depths": index.depths, "view_indices": index.view_indices}
            np.savez(temp_path, allow_pickle=False, cameras=_pack_cameras(index.cameras), **columns)
    except (OSError, ProtectError) as error:
        logger.warning("cannot cache the feature index at %s: %s", path, error)
    return index


def _index_view(renderer: Renderer, camera: Camera) -> tuple[Features, Float[np.ndarray, " n"]]:
    frame = renderer.render_frame(camera)
    image = composite_to_uint8(frame.image[..., :4], 0.5)
    features = extract_features(image, 2 * FEATURES_PER_VIEW, MAX_VIEW_SIZE)
    x, y = _to_xy(features.positions).astype(int).T
    rows = np.flatnonzero(frame.image[y, x, 3] > 0.5)[:FEATURES_PER_VIEW]
    return features.take_rows(rows), get_depth(frame)[y[rows], x[rows]]


def _pack_cameras(cameras: Sequence[Camera]) -> Float[np.ndarray, "cameras 19"]:
    return np.array([[*camera.position, *camera.rotation.flat, *camera.intrinsics] for camera in cameras], np.float64)


def _unpack_camera(row: Float[np.ndarray, " 19"]) -> Camera:
    fx, fy, cx, cy, width, height, near = row[12:].tolist()
    return Camera(row[:3], row[3:12].reshape(3, 3), Intrinsics(fx, fy, cx, cy, int(width), int(height), near))


def _to_xy(positions: np.ndarray) -> Float[np.ndarray, "n 2"]:
    return np.column_stack([positions.real, positions.imag]).astype(np.float64)
