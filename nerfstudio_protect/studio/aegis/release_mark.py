"""The radiance watermark of a baked release.

The original of a NeRF is a splat that is fitted to it and saved beside the ledger. That splat's radiance field is added
to the colors that the release is distilled from.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

from nerfstudio_protect.aegis.distillation.splat_fitting import fit_splats, render_views
from nerfstudio_protect.aegis.rays import Renderer, to_uint8
from nerfstudio_protect.errors import ConflictingMarkError
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.studio.aegis.teachers import Teacher
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.issuer import Buyer, Issuer, Original
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.radiance import detection
from nerfstudio_protect.watermark.radiance.field import RadianceField
from nerfstudio_protect.watermark.radiance.scoring import score_seeds
from nerfstudio_protect.watermark.seeds import derive_seeds
from nerfstudio_protect.watermark.suspects import RasterSuspect
from nerfstudio_protect.watermark.verification import Verifier

FITTING_VIEW_COUNTS = {"cpu": 40, "cuda": 100}
VIEW_PIXEL_COUNTS = {"cpu": 256**2, "cuda": 400**2}
READBACK_VIEW_COUNT = 12
MIN_READBACK_Z = 9.0
"""At the false-positive rate of 1e-9, this z-score identifies one buyer among 100 million."""
INITIAL_FIELD_GAIN, FIELD_GAIN_FACTOR = 2.0, 1.4
"""The field is stronger than in a splat, because the fitted original matches the NeRF only approximately."""


class _RenderedSuspect(RasterSuspect):
    """Renders of a run, which are not stored in any file."""

    kind, sha256 = "video", ""

    def __init__(self, name: str, images: Sequence[RGBImage]) -> None:
        self.name, self.images = name, images


class ReleaseMark:
    """The watermark of one buyer's release of one run.

    Args:
        issuer: Holds the key and the ledger.
        buyer: The recipient.
        checkpoint_path: The run's checkpoint. Its hash identifies the original, which all buyers of the run share.
    """

    def __init__(self, issuer: Issuer, buyer: Buyer, checkpoint_path: Path) -> None:
        self.issuer, self.buyer, self.gain = issuer, buyer, INITIAL_FIELD_GAIN
        self._seed = derive_seeds(issuer.key, [buyer.payload])
        self._reference_path = issuer.ledger.originals_directory / f"{compute_sha256([checkpoint_path])}.nerf"
        self.original: Original | None = None
        with suppress(FileNotFoundError):
            self.original = issuer.get_saved_original(self._reference_path.read_text())

    def prepare_field(self, teacher: Teacher, run: Path) -> None:
        """Fit and save the original unless an earlier release did, and derive the buyer's field from it.

        Raises:
            ConflictingMarkError: `teacher` already has a radiance watermark of this key.
        """
        if self.original is None:
            device = teacher.device
            view_count, pixel_count = FITTING_VIEW_COUNTS[device.type], VIEW_PIXEL_COUNTS[device.type]
            views = render_views(teacher, teacher.train_cameras, device, view_count, pixel_count)
            self._check_no_watermark([_to_image(view.rgba) for view in views], run)
            self.original = self.issuer.save_original(fit_splats(views))
            with atomic_write(self._reference_path, overwrite=True) as temp_path:
                temp_path.write_text(self.original.sha256)
        self._field = RadianceField(read_splats(self.original.path), self.original.sha256, self._seed)

    def render_marked(self, renderer: Renderer, rays: RayBundle) -> dict[str, Tensor]:
        """Render `rays`, and add the field at each ray's depth to its color."""
        outputs = renderer(rays)
        points = rays.origins + outputs["depth"] * rays.directions
        field_values = self._field.evaluate(points.numpy(force=True), outputs["rgb"].numpy(force=True))
        offsets = self.gain * outputs["accumulation"] * points.new_tensor(field_values)
        names = {"rgb", "rgb_coarse"} & outputs.keys()
        return outputs | {name: (outputs[name] + offsets).clamp(0, 1) for name in names}

    def measure_z_score(self, renderer: Renderer, teacher: Teacher) -> float:
        """Return the buyer's z-score in renders of `renderer`, computed as in `verify`, or 0 if registration fails."""
        assert self.original is not None
        cameras = max(
            teacher.eval_cameras, teacher.train_cameras, key=lambda cameras: min(len(cameras), READBACK_VIEW_COUNT)
        )
        device = teacher.device
        views = render_views(renderer, cameras, device, READBACK_VIEW_COUNT, VIEW_PIXEL_COUNTS[device.type])
        original = detection.Original(self.original.sha256, partial(read_splats, self.original.path))
        for result in detection.detect_in_images([_to_image(view.rgba) for view in views], [original]):
            if result.votes is not None:
                return score_seeds(result.votes, original.sha256, self._seed)[0].z
        return 0.0

    def _check_no_watermark(self, images: Sequence[RGBImage], run: Path) -> None:
        verdict = Verifier([self.issuer.key]).search(_RenderedSuspect(str(run), images))
        for attribution in verdict.attributions:
            owner = attribution.message or attribution.match.payload_hex
            raise ConflictingMarkError(
                f'{run} already has this key\'s mark for "{owner}"; bake the unmarked run instead'
            )


def _to_image(rgba: Tensor) -> RGBImage:
    """Composite premultiplied `rgba` over gray."""
    return to_uint8(rgba[..., :3] + 0.5 * (1 - rgba[..., 3:])).numpy(force=True)
