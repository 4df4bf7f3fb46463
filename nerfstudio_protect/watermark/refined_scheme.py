"""The keyed scheme with progressive embedding, and optionally with the render mark."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats.registry import find_format_by_name
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.images import apply_jpeg_round_trip
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.refinement import staged_embedding
from nerfstudio_protect.watermark.refinement.reference_scene import map_lod_levels
from nerfstudio_protect.watermark.render_mark import embedding as render_mark_embedding
from nerfstudio_protect.watermark.render_mark.detection import find_render_marks
from nerfstudio_protect.watermark.schemes import KeyedScheme, MarkResult, confirm_mark

TRIAL_IMAGE_COUNT, TRIAL_IMAGE_SIZE = 20, 512
MIN_TRIAL_DETECTIONS = 5
STEPS_AFTER_RENDER_MARK = 300
"""The render mark's distortion is ten times the native mark's, so more refinement steps have no visible effect."""


@dataclass(frozen=True)
class RefinedScheme(KeyedScheme):
    """Embeds keyed watermarks with less distortion, by optimizing against renders. They verify as keyed watermarks."""

    render_mark: bool = False
    """Whether to embed the render mark too."""
    lossy: bool = True
    """Whether the output format quantizes values. If it does not, rotations and higher SH are optimized too."""
    step_scale: float = 1.0
    """Multiplies the number of optimization steps."""
    cameras: Sequence[Camera] = ()
    """Views to optimize. If empty, views are selected automatically."""

    capabilities = replace(KeyedScheme.capabilities, uses_torch=True)

    @classmethod
    def writing(cls, output: str | Path, render_mark: bool = False, cameras: Sequence[Camera] | None = None) -> Self:
        """Create the scheme for one output format.

        Args:
            output: Path of the copy. Only its suffix is used.
            render_mark: Whether to embed the render mark too.
            cameras: Views to optimize. By default they are selected automatically.

        Returns:
            The `scheme` argument of `embed`.
        """
        output_format = find_format_by_name(Path(output).name)
        return cls(render_mark, lossy=output_format is None or output_format.lossy, cameras=cameras or ())

    def mark_splats(self, splats: Splats, key: Key, payload: int) -> MarkResult:
        """Return `splats` with the watermark of `payload`, or raise EmbeddingError if the scene cannot store it."""
        # The plain watermark takes a second, and rejects an unsuitable scene before minutes of optimization.
        confirm_mark(super().mark_splats(splats, key, payload).splats, key, payload, "the scene")
        marked_splats = map_lod_levels(splats, partial(self._optimize_splats, key=key, payload=payload))
        if not self.render_mark:
            return MarkResult(marked_splats)
        detections = self._detect_in_trial_images(marked_splats.select_finest_level(), key, payload)
        if sum(detections) < MIN_TRIAL_DETECTIONS:
            raise EmbeddingError(
                f"the render mark was detected in only {sum(detections)} of {len(detections)} trial images: the scene "
                "has too few colors or too much texture; omit --render-mark"
            )
        return MarkResult(marked_splats, ("native", "render"), detections)

    def _optimize_splats(self, splats: Splats, key: Key, payload: int) -> Splats:
        if self.render_mark:
            step_count = self._scale_step_count(render_mark_embedding.STEP_COUNT)
            splats = render_mark_embedding.embed_render_mark(splats, key, payload, step_count, self.cameras)
        step_count = self._scale_step_count(
            STEPS_AFTER_RENDER_MARK if self.render_mark else staged_embedding.STEP_COUNT
        )
        return staged_embedding.refine_splats(splats, key, payload, step_count, self.lossy, self.cameras)

    def _scale_step_count(self, step_count: int) -> int:
        return max(1, round(self.step_scale * step_count))

    def _detect_in_trial_images(self, splats: Splats, key: Key, payload: int) -> tuple[bool, ...]:
        """Return whether the render mark is detected in each of TRIAL_IMAGE_COUNT JPEG-compressed renders."""
        cameras = pick_cameras(splats, TRIAL_IMAGE_COUNT, TRIAL_IMAGE_SIZE)
        images = (apply_jpeg_round_trip(composite_to_uint8(render(splats, camera))) for camera in cameras)
        return tuple(bool(find_render_marks(image, {key: [payload]})) for image in images)
