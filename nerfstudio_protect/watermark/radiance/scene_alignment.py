"""Alignment of a suspect scene with the original, through renders of both."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from nerfstudio_protect.splats.cameras import ViewSelector
from nerfstudio_protect.splats.render import Camera, Renderer, composite_to_uint8, get_depth, get_renderable_mask
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.radiance.alignment import AlignedView, Alignment, estimate_coarse_alignment
from nerfstudio_protect.watermark.radiance.index import get_view_size, sample_cameras
from nerfstudio_protect.watermark.radiance.pose import Points, fit_similarity

GLOBAL_VIEW_COUNT = 5
LOCAL_VIEW_COUNT = 8
VOTING_VIEW_COUNT = 14
VOTING_SIZE_FACTOR = 1.5
MIN_OVERLAP_COUNT = 100
MIN_OVERLAP_GAIN = 1.1
"""Minimum ratio of overlap sizes at which the handedness opposite to the aligned image's is selected."""
MAX_TREE_POINT_COUNT = 100_000
OVERLAP_TOLERANCE = 0.1
"""Distance within which two scenes overlap, as a fraction of the radius of the smaller one."""
MIN_OVERLAP_FRACTION = 0.8
"""A scene is cropped to the overlap if a smaller fraction of its Gaussians lies there."""


class SceneView(NamedTuple):
    """A render of the suspect scene."""

    camera: Camera
    image: RGBImage
    depth: Float[np.ndarray, "height width"]


class Overlap(NamedTuple):
    """The region that the suspect and the original both contain."""

    similarity: Similarity
    """From the suspect's frame to the original's."""
    suspect_rows: Int[np.ndarray, " rows"]
    suspect_renderer: Renderer
    original_renderer: Renderer

    @property
    def is_empty(self) -> bool:
        """Whether either scene has fewer than `MIN_OVERLAP_COUNT` Gaussians in the region."""
        return min(len(self.suspect_rows), len(self.original_renderer.splats)) < MIN_OVERLAP_COUNT


class SceneAlignment(NamedTuple):
    """The overlap of two scenes, and aligned renders of the suspect's part."""

    overlap: Overlap
    views: list[AlignedView]


def _render_view(renderer: Renderer, camera: Camera) -> SceneView:
    """Render the scene of `renderer` over gray."""
    frame = renderer.render_frame(camera)
    return SceneView(camera, composite_to_uint8(frame.image[..., :4], 0.5), get_depth(frame))


def render_search_views(suspect: Splats) -> list[SceneView]:
    """Render the whole of `suspect`, and clusters within it that may be originals inserted into a host scene."""
    selector, rng = ViewSelector(suspect, get_view_size(suspect)), np.random.default_rng(0)
    cameras = selector.select_views(GLOBAL_VIEW_COUNT, rng) + selector.select_local_views(LOCAL_VIEW_COUNT, rng)
    renderer = Renderer(suspect, selector.center)
    return [_render_view(renderer, camera) for camera in cameras]


def align_scene(
    suspect: Splats,
    original_renderer: Renderer,
    search_view: SceneView,
    alignment: Alignment,
    user_cameras: Sequence[Camera],
) -> SceneAlignment | None:
    """Extend the `alignment` of one render of `suspect` to the whole scene, or return None if it fails validation.

    `user_cameras`, in the original's frame, replace half of the automatic views.
    """
    # The back of a thin surface renders mirrored, so the image does not determine whether the scene is mirrored.
    is_mirrored = bool(np.linalg.det(alignment.camera.rotation) < 0)
    similarities = [_estimate_similarity([(search_view, alignment)], value) for value in (is_mirrored, not is_mirrored)]
    if not all(similarity.scale > 0 for similarity in similarities):
        return None
    overlaps = [_crop_to_overlap(suspect, original_renderer, similarity) for similarity in similarities]
    overlap = overlaps[len(overlaps[1].suspect_rows) > MIN_OVERLAP_GAIN * len(overlaps[0].suspect_rows)]
    if overlap.is_empty:
        return None
    # A transform from one view is inaccurate for distant regions, so the overlap is recomputed from more views.
    size = round(VOTING_SIZE_FACTOR * get_view_size(overlap.original_renderer.splats))
    selector, rng = ViewSelector(overlap.suspect_renderer.splats, size), np.random.default_rng(1)
    selected_cameras, half_view_count = selector.select_views(VOTING_VIEW_COUNT - 1, rng), VOTING_VIEW_COUNT // 2
    similarity, views = _align_views(
        overlap, [search_view.camera.resize(size), *selected_cameras[: half_view_count - 1]]
    )
    if not views or (overlap := _crop_to_overlap(suspect, original_renderer, similarity)).is_empty:
        return None
    # A retrained scene is accurate only near the attacker's cameras: those of the user, or outside an object.
    cameras = [
        camera.transform(similarity.invert()).resize(size)
        for camera in sample_cameras(user_cameras, 2 * half_view_count)
    ]
    if not cameras:
        is_object = all(map(selector.is_exterior, selected_cameras))
        cameras = (
            selected_cameras[half_view_count - 1 :] if is_object else selector.select_close_views(half_view_count, rng)
        )
    similarity, additional_views = _align_views(overlap, cameras)
    return SceneAlignment(overlap._replace(similarity=similarity), additional_views + views)


def _align_views(overlap: Overlap, cameras: list[Camera]) -> tuple[Similarity, list[AlignedView]]:
    """Align renders of the suspect from `cameras`, and refit the transform to those that align."""
    pairs = []
    for camera in cameras:
        view = _render_view(overlap.suspect_renderer, camera)
        if alignment := estimate_coarse_alignment(
            view.image, overlap.original_renderer, camera.transform(overlap.similarity)
        ):
            pairs.append((view, alignment))
    if not pairs:
        return overlap.similarity, []
    views = [AlignedView(index, view.image, alignment) for index, (view, alignment) in enumerate(pairs)]
    return _estimate_similarity(pairs, bool(np.linalg.det(overlap.similarity.orthogonal) < 0)), views


def _estimate_similarity(pairs: list[tuple[SceneView, Alignment]], is_mirrored: bool) -> Similarity:
    """Return the transform from the suspect's frame to the original's, given renders with their alignments."""
    suspect_points = []
    for view, alignment in pairs:
        x, y = alignment.pixels.clip(0, np.array(view.depth.shape[::-1]) - 1).astype(int).T
        suspect_points.append(view.camera.unproject(alignment.pixels, view.depth[y, x]))
    original_points = np.concatenate([alignment.points for _, alignment in pairs])
    return fit_similarity(np.concatenate(suspect_points), original_points, is_mirrored)


def _crop_to_overlap(suspect: Splats, original_renderer: Renderer, similarity: Similarity) -> Overlap:
    """Remove a host scene from `suspect`, and the parts that `suspect` lacks from the original."""
    original = original_renderer.splats
    suspect_rows, original_rows = (np.flatnonzero(get_renderable_mask(splats)) for splats in (suspect, original))
    suspect_points = similarity.transform_field("means", suspect.means[suspect_rows].astype(np.float64))
    original_points = original.means[original_rows]
    tolerance = OVERLAP_TOLERANCE * min(_compute_radius(suspect_points), _compute_radius(original_points))
    suspect_rows = suspect_rows[_select_near_points(suspect_points, original_points, tolerance)]
    original_rows = original_rows[_select_near_points(original_points, suspect_points, tolerance)]
    origin = original_renderer.origin
    suspect_renderer = Renderer(suspect.take(suspect_rows), similarity.invert().transform_field("means", origin))
    return Overlap(similarity, suspect_rows, suspect_renderer, Renderer(original.take(original_rows), origin))


def _select_near_points(points: Points, targets: Points, tolerance: float) -> np.ndarray | slice:
    """Select the `points` within `tolerance` of `targets`, or all if `MIN_OVERLAP_FRACTION` of them are."""
    tree = KDTree(targets[:: len(targets) // MAX_TREE_POINT_COUNT + 1], balanced_tree=False)
    is_near = np.isfinite(tree.query(points, eps=0.5, distance_upper_bound=tolerance, workers=-1)[0])
    return is_near if is_near.mean() < MIN_OVERLAP_FRACTION else slice(None)


def _compute_radius(points: Points) -> float:
    sample = points[:: len(points) // 5000 + 1]
    return float(np.quantile(np.linalg.norm(sample - np.median(sample, axis=0), axis=1), 0.8))
