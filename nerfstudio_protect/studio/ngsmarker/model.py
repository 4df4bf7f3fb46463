"""Splatfacto with a watermark, which a guide preserves during the final training steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import UInt8
from torch import Tensor

from nerfstudio_protect.errors import RunError
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.studio.ngsmarker.config_resolution import UNMARKED_STEP, load_key_and_payload
from nerfstudio_protect.studio.ngsmarker.splatfacto import PortableSplatfacto
from nerfstudio_protect.studio.ngsmarker.viewer import MarkControls
from nerfstudio_protect.studio.workarounds.export_guard import GuardedExportSplatfacto
from nerfstudio_protect.watermark.progressive import Guide

if TYPE_CHECKING:
    from nerfstudio_protect.studio.ngsmarker.config import NgsMarkerModelConfig


def _create_unmarked_buffers() -> dict[str, Tensor]:
    return {"marked_at": torch.tensor(UNMARKED_STEP), "original_sha256": torch.zeros(32, dtype=torch.uint8)}


class NgsMarkerModel(PortableSplatfacto, GuardedExportSplatfacto):
    """The model of splatfacto-ngsmarker."""

    config: NgsMarkerModelConfig
    marked_at: Tensor
    """The step at which the watermark was embedded. The parameters contain it at every later step."""
    original_sha256: UInt8[Tensor, "32"]
    """Hash of the unmarked scene that was saved beside the ledger. Zeros if unmarked or of format 1."""
    guide: Guide | None = None
    target_gaussians: Gaussians[Tensor] | None = None
    """If set, the loss compares renders with those of these Gaussians, because the images lack the radiance field."""

    def populate_modules(self) -> None:
        super().populate_modules()
        for name, value in _create_unmarked_buffers().items():
            self.register_buffer(name, value)
        self.controls = MarkControls(self, lambda: load_key_and_payload(self.config))

    @property
    def is_marked(self) -> bool:
        return int(self.marked_at) != UNMARKED_STEP

    def load_state_dict(self, state: dict[str, Tensor], **options: Any) -> None:  # type: ignore[override]
        """Load `state`, which may come from upstream splatfacto."""
        super().load_state_dict({**_create_unmarked_buffers(), **state}, **options)

    def get_rendered_gaussians(self) -> Gaussians[Tensor]:
        gaussians = self.get_gaussians()
        if not self.training:
            return self.controls.apply_confidence_colors(gaussians)
        return gaussians if self.guide is None else self.guide.project_gaussians(gaussians)

    def get_outputs(self, camera: Any) -> dict[str, Any]:
        outputs = super().get_outputs(camera)
        if self.training and self.target_gaussians is not None:
            with torch.no_grad():
                target_outputs, _ = self.render_gaussians(self.target_gaussians, camera, outputs["background"])
            outputs["target_rgb"] = target_outputs["rgb"]
        return outputs

    def get_loss_dict(self, outputs: dict[str, Any], *arguments: Any, **options: Any) -> dict[str, Tensor]:
        if "target_rgb" in outputs:
            return {"main_loss": (outputs["rgb"] - outputs["target_rgb"]).square().sum()}
        return super().get_loss_dict(outputs, *arguments, **options)

    def step_post_backward(self, step: int) -> None:
        if self.guide is None:
            super().step_post_backward(step)
        else:
            with self.edit_gaussians() as gaussians:
                self.guide.apply_constraints(gaussians)

    def validate_export(self) -> None:
        if not self.is_marked and not self.config.unmarked:
            raise RunError(
                "this run stopped before it was marked; resume it: ns-train splatfacto-ngsmarker --load-config CONFIG"
            )
