"""Suspect images, matched against feature indices and aligned with an original."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from nerfstudio_protect.splats.render import Camera, Renderer
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.radiance.alignment import (
    AlignedView,
    Alignment,
    crop_to_scene,
    estimate_coarse_alignment,
)
from nerfstudio_protect.watermark.radiance.features import Features, extract_features
from nerfstudio_protect.watermark.radiance.index import MIN_MATCH_COUNT, FeatureIndex, ViewMatch, index_views
from nerfstudio_protect.watermark.radiance.pose import estimate_cameras, fit_sparse_matches

SINGLE_IMAGE_LIMITS = 1500, 1400
MULTI_IMAGE_LIMITS = 500, 800
"""Number of features per image, and the image side at which they are extracted."""
MAX_ATTEMPT_COUNT = 3
"""Limit on the matches of one image from which alignment starts."""
STRONG_MATCH_COUNT = 16
"""Number of consistent features that unrelated images rarely reach."""
MAX_WEAK_FAILURE_COUNT, MAX_FAILURE_COUNT = 6, 24
"""Numbers of failed alignments, over all images, after which weak matches and then all matches are skipped."""
SUFFICIENT_CORRELATION = 0.6
"""Below this threshold, an alignment may be a local optimum, so the remaining matches are also evaluated."""
REMATCH_SIZE = 380
MAX_REMATCH_COUNT = 4
MIN_REMATCHED_COUNT, SUFFICIENT_MATCH_COUNT = 10, 50
"""Match counts below which a camera is rejected, and at which rematching stops."""

ImageMatches = tuple[int, list[ViewMatch]]
"""The index of an image, and its matches."""


class ImageQuery:
    """The images of one suspect. Their features are extracted on first use."""

    def __init__(self, images: Sequence[RGBImage]) -> None:
        self._images = images
        # In bit-reversed order, every prefix samples the whole video uniformly.
        self._order = sorted(range(len(images)), key=lambda index: f"{index:016b}"[::-1])
        feature_limits = SINGLE_IMAGE_LIMITS if len(images) == 1 else MULTI_IMAGE_LIMITS
        self._get_features = functools.cache(lambda image_index: extract_features(images[image_index], *feature_limits))

    def compute_rank_score(self, index: FeatureIndex, image_count: int) -> int:
        """Return the highest rank score in `index` among `image_count` of the images."""
        return max((index.compute_rank_score(self._get_features(i)) for i in self._order[:image_count]), default=0)

    def iter_matches(self, index: FeatureIndex) -> Iterator[ImageMatches]:
        """Yield the images that match a view of `index`."""
        for image_index in self._order:
            if matches := index.find_matches(self._get_features(image_index)):
                yield image_index, matches

    def iter_aligned_views(self, image_matches: Iterable[ImageMatches], renderer: Renderer) -> Iterator[AlignedView]:
        """Yield the images for which one of the best matches yields a camera for the scene of `renderer`."""
        failure_count = 0
        for image_index, matches in image_matches:
            image, features = self._images[image_index], self._get_features(image_index)
            alignments = []
            for match in matches[:MAX_ATTEMPT_COUNT]:
                is_strong = len(match.points) >= STRONG_MATCH_COUNT
                if failure_count >= (MAX_FAILURE_COUNT if is_strong else MAX_WEAK_FAILURE_COUNT):
                    break
                if alignment := _align_image(image, features, renderer, match):
                    alignments.append(alignment)
                    if alignment.correlation >= SUFFICIENT_CORRELATION:
                        break
                else:
                    failure_count += 1
            if alignments:
                yield AlignedView(image_index, image, max(alignments, key=lambda alignment: alignment.correlation))


def _align_image(image: RGBImage, features: Features, renderer: Renderer, match: ViewMatch) -> Alignment | None:
    for initial_camera in estimate_cameras(match, image.shape[1], image.shape[0]):
        camera = _rematch_features(image, features, renderer, initial_camera)
        if camera and (alignment := estimate_coarse_alignment(image, renderer, camera)):
            return alignment
    return None


def _rematch_features(image: RGBImage, features: Features, renderer: Renderer, camera: Camera) -> Camera | None:
    """Match `features` against renders from `camera` and refit it, while the number of matches grows."""
    match_count = 0
    for _ in range(MAX_REMATCH_COUNT):
        if not (crop := crop_to_scene(image, renderer, camera, REMATCH_SIZE)):
            break
        view = crop[1]
        match = index_views(renderer, [view]).match_view(features, 0)
        if len(match.points) <= max(match_count, MIN_MATCH_COUNT):
            break
        match_count = len(match.points)
        camera = fit_sparse_matches(camera, match.points, match.pixels, camera.intrinsics.fx / view.intrinsics.fx)
        if match_count >= SUFFICIENT_MATCH_COUNT:
            break
    return camera if match_count >= MIN_REMATCHED_COUNT else None
