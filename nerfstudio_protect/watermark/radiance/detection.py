"""Informed detection: registration of a suspect to candidate originals, and votes for `scoring.score_seeds`.

No function that this module calls receives a key, a seed or a sign. Ranking, registration, view selection and weights
are therefore independent of the signs that are tested, which the false-positive bound requires.
"""

from __future__ import annotations

import enum
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee
from operator import itemgetter

import numpy as np
from jaxtyping import Int

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.render import Camera, Renderer, get_renderable_mask
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.radiance import scene_alignment
from nerfstudio_protect.watermark.radiance.alignment import AlignedView, refine_alignment
from nerfstudio_protect.watermark.radiance.field import FieldLayout
from nerfstudio_protect.watermark.radiance.gaussian_matching import compute_gaussian_votes
from nerfstudio_protect.watermark.radiance.index import FeatureIndex, load_index
from nerfstudio_protect.watermark.radiance.query import MAX_ATTEMPT_COUNT, STRONG_MATCH_COUNT, ImageQuery
from nerfstudio_protect.watermark.radiance.scoring import VoteSets, normalize_votes
from nerfstudio_protect.watermark.radiance.voting import (
    IMAGE_NOISE,
    SCENE_NOISE,
    NoiseModel,
    compute_color_gradients,
    compute_votes,
    render_comparison,
)

MIN_RANKED_IMAGE_COUNT = 4
MAX_RANKED_PAIR_COUNT = 400
"""Limit on the number of (image, original) pairs that are ranked."""
MIN_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT = 2, 8
MIN_RANK_SCORE = 6
"""Originals beyond the first `MIN_CANDIDATE_COUNT` are matched in full if their rank score reaches this threshold."""
MIN_VIEW_COUNT, MAX_VIEW_COUNT = 4, 16
MAX_RENDERED_GAUSSIAN_COUNT = 16_000_000
"""Limit on view count times Gaussian count. Unlike a timeout, it bounds the run time deterministically."""


@dataclass(frozen=True, eq=False)
class Original:
    """An unmarked scene that a suspect may show."""

    sha256: str
    load: Callable[[], Splats]
    """Reads the scene, or raises `ProtectError`. It is called only on an index cache miss, and for registration."""
    cameras: Sequence[Camera] = ()
    """Views that are indexed in addition to the automatic ones."""


class Status(enum.Enum):
    """The outcome of registering a suspect to one original."""

    REGISTERED = "registered"
    UNREGISTERED = "unregistered"
    """The suspect shares features with the original, but no camera was recovered."""
    UNAVAILABLE = "unavailable"
    """The original could not be read."""


@dataclass(frozen=True, eq=False)
class Detection:
    """The result for one original. The fields after `error` are set if `status` is `REGISTERED`."""

    original: Original
    status: Status
    error: str | None = None
    votes: VoteSets | None = field(default=None, repr=False)
    view_count: int = 0
    """Number of images or renders that contributed to `votes`."""
    camera: Camera | None = None
    """Camera of the best view, in the original's frame. Its rotation has determinant -1 if the suspect is mirrored."""
    image_index: int = 0
    """Index of the best view among the images."""
    suspect_image: RGBImage | None = field(default=None, repr=False)
    original_image: RGBImage | None = field(default=None, repr=False)
    rows: Int[np.ndarray, " rows"] | None = field(default=None, repr=False)
    """For a suspect scene, its rows that overlap the original."""


def detect_in_images(images: Sequence[RGBImage], originals: Sequence[Original]) -> list[Detection]:
    """Register one image, or the frames of one video, to the originals that they show.

    Args:
        images: Images from unknown cameras. The votes of all that register are added.
        originals: The candidates. Each is indexed on first use, and the index is cached on disk.

    Returns:
        One entry per original that the images resemble or that could not be read.
    """

    def register_original(original: Original, renderer: Renderer, views: Iterator[AlignedView]) -> Detection | None:
        layout = FieldLayout(renderer.splats, original.sha256)
        return _collect_votes(original, renderer, layout, views, IMAGE_NOISE)

    return _search_originals(images, originals, register_original)


def detect_in_scene(suspect: Splats, originals: Sequence[Original]) -> list[Detection]:
    """Register a scene to the originals that it contains, in any frame and scale, also if it is mirrored or cropped.

    Args:
        suspect: The scene, which need not share any Gaussian with an original.
        originals: The candidates. Each is indexed on first use, and the index is cached on disk.

    Returns:
        One entry per original that the scene resembles or that could not be read.
    """
    if not originals or not get_renderable_mask(suspect).any():
        return []
    search_views = scene_alignment.render_search_views(suspect)

    def register_original(original: Original, renderer: Renderer, views: Iterator[AlignedView]) -> Detection | None:
        best_alignment = None
        for view in islice(views, MAX_ATTEMPT_COUNT):
            search_view = search_views[view.image_index]
            alignment = scene_alignment.align_scene(suspect, renderer, search_view, view.alignment, original.cameras)
            if alignment and (not best_alignment or len(alignment.views) > len(best_alignment.views)):
                best_alignment = alignment
                if len(best_alignment.views) > scene_alignment.VOTING_VIEW_COUNT // 3:
                    break
        if not best_alignment:
            return None
        layout, overlap = FieldLayout(renderer.splats, original.sha256), best_alignment.overlap
        detection = _collect_votes(original, overlap.original_renderer, layout, best_alignment.views, SCENE_NOISE)
        assert detection and detection.votes is not None
        overlap_splats = overlap.suspect_renderer.splats, overlap.original_renderer.splats
        if (gaussian_votes := compute_gaussian_votes(*overlap_splats, overlap.similarity, layout)) is not None:
            vote_sets = [normalize_votes(votes) for votes in (detection.votes[0], gaussian_votes)]
            detection = replace(detection, votes=np.array([*vote_sets, vote_sets[0] + vote_sets[1]]))
        return replace(detection, rows=overlap.suspect_rows)

    return _search_originals([view.image for view in search_views], originals, register_original)


def _search_originals(
    images: Sequence[RGBImage],
    originals: Sequence[Original],
    register_original: Callable[[Original, Renderer, Iterator[AlignedView]], Detection | None],
) -> list[Detection]:
    """Rank `originals`, and call `register_original` with the aligned `images` for each that they match."""
    query, detections = ImageQuery(images), []
    ranking: list[tuple[int, Original, FeatureIndex]] = []
    ranked_image_count = max(MIN_RANKED_IMAGE_COUNT, MAX_RANKED_PAIR_COUNT // max(len(originals), 1))
    for original in track_progress(originals, "Indexing originals"):
        try:
            index = load_index(original.sha256, original.load, original.cameras)
        except ProtectError as error:
            detections.append(Detection(original, Status.UNAVAILABLE, str(error)))
            continue
        score = query.compute_rank_score(index, ranked_image_count) if len(originals) > MIN_CANDIDATE_COUNT else 0
        ranking = heapq.nlargest(MAX_CANDIDATE_COUNT, [*ranking, (score, original, index)], key=itemgetter(0))
    for rank, (score, original, index) in enumerate(ranking):
        if rank >= MIN_CANDIDATE_COUNT and score < MIN_RANK_SCORE:
            break
        matches = query.iter_matches(index)
        if not (first_match := next(matches, None)):
            continue
        try:
            renderer = Renderer(original.load(), index.cameras[0].position)
        except ProtectError as error:
            detections.append(Detection(original, Status.UNAVAILABLE, str(error)))
            continue
        matches, attempted_matches = tee(chain([first_match], matches))
        if detection := register_original(original, renderer, query.iter_aligned_views(matches, renderer)):
            detections.append(detection)
        elif any(len(match.points) >= STRONG_MATCH_COUNT for _, (match, *_) in attempted_matches):
            detections.append(Detection(original, Status.UNREGISTERED))
    return detections


def _collect_votes(
    original: Original, renderer: Renderer, layout: FieldLayout, views: Iterable[AlignedView], noise: NoiseModel
) -> Detection | None:
    """Add the votes of `views`. `renderer` renders the scene of `original`, or a part of it."""
    max_view_count = np.clip(MAX_RENDERED_GAUSSIAN_COUNT // len(renderer.splats), MIN_VIEW_COUNT, MAX_VIEW_COUNT)
    gradients, refined_views = np.zeros_like(renderer.gaussians.sh_dc), []
    for view in islice(views, int(max_view_count)):
        alignment = refine_alignment(view.image, renderer, view.alignment)
        gradients += compute_color_gradients(view.image, renderer, alignment.camera, noise.floors)
        refined_views.append(view._replace(alignment=alignment))
    if not refined_views:
        return None
    best_view = max(refined_views, key=lambda view: view.alignment.correlation)
    suspect_image, original_image = render_comparison(best_view.image, renderer, best_view.alignment.camera)
    return Detection(
        original,
        Status.REGISTERED,
        votes=compute_votes(gradients, renderer, layout, noise.gradient_exponent)[None],
        view_count=len(refined_views),
        camera=best_view.alignment.camera,
        image_index=best_view.image_index,
        suspect_image=suspect_image,
        original_image=original_image,
    )
