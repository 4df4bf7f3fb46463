"""A protected scene as a nerfstudio model. Only the viewer's authenticated owner can get unprotected outputs."""

from __future__ import annotations

import contextvars
import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.model_components.renderers import RGBRenderer
from nerfstudio.models.base_model import Model, ModelConfig
from nerfstudio.utils import colormaps
from torch import Tensor, nn

from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import PLACEHOLDER_GRAY, ImageFloat, visualize_difference
from nerfstudio_protect.aegis.training.budget_controller import BudgetController
from nerfstudio_protect.errors import RunError
from nerfstudio_protect.studio.aegis.viewer import OwnerControls, OwnerSettings
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from nerfstudio_protect.studio.workarounds.viewer_threads import is_viewer_thread
from nerfstudio_protect.utils.metrics import IMAGE_METRICS

if TYPE_CHECKING:
    from nerfstudio_protect.studio.aegis.config import AegisModelConfig


class AegisModel(Model):
    """The attributes `scene` and `governor` are checkpoint keys."""

    config: AegisModelConfig

    def populate_modules(self) -> None:
        self.scene = ProtectedScene(self.build_base_model, self.config.recipe, self.config.views, self.config.voxels)
        self.governor = BudgetController()
        self.owner_controls = OwnerControls()

    def build_base_model(self, config: ModelConfig | None = None) -> Model:
        """Return a new, untrained model from `config`, which defaults to the base run's model config."""
        config = copy.deepcopy(config or self.config.base.pipeline.model)
        with defer_lpips():
            base = config.setup(scene_box=self.scene_box, num_train_data=self.num_train_data, **self.kwargs)
        base.update_to_step(self.config.base_step)
        return base

    def __getattr__(self, name: str) -> Any:
        # ns-export marching-cubes reads an SDF from `field`.
        return self.scene.output_model.field if name == "field" else super().__getattr__(name)

    def require_finished(self, run: Path | str = "the protected run") -> None:
        """Raise `RunError`, naming `run`, unless training has completed. Until then the renders are nearly clean."""
        if not self.scene.finished:
            raise RunError(f"{run} has not finished training; resume it with ns-train aegis-nerfacto --load-dir")

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"protection": [parameter for parameter in self.scene.parameters() if parameter.requires_grad]}

    def get_outputs(self, ray_bundle: RayBundle | Cameras) -> dict[str, Any]:
        assert isinstance(ray_bundle, RayBundle)
        if (owner_settings := self.owner_controls.get_owner_settings()) is not None:
            # The viewer interrupts a render at any line, which must not leave the protection disabled in its thread.
            return contextvars.copy_context().run(self._get_owner_outputs, ray_bundle, owner_settings)
        outputs = self.scene(ray_bundle)
        if is_viewer_thread() and not self.scene.finished:
            tensors = {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
            return {name: torch.full_like(tensor, PLACEHOLDER_GRAY) for name, tensor in tensors.items()}
        return outputs

    def _get_owner_outputs(self, rays: RayBundle, settings: OwnerSettings) -> dict[str, Tensor]:
        if settings.view == "sensitivity":
            return self.scene.render_sensitivity(rays)
        if settings.view == "perturbation":
            outputs = self.scene(rays)
            return {**outputs, "rgb": visualize_difference(self.scene.render_clean(rays)["rgb"], outputs["rgb"])}
        return self.scene(rays) if settings.protected else self.scene.render_clean(rays)

    def get_loss_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:
        """Return no losses: they depend on whole views and on the targets, so `TrainingModule` computes them."""
        return {}

    def get_rgba_image(self, outputs: dict[str, Tensor], output_name: str = "rgb") -> Tensor:
        return self.scene.base.get_rgba_image(outputs, output_name)

    def blend_background(self, image: Tensor) -> ImageFloat:
        """Composite an RGB or RGBA `image` over the base model's background, on the model's device."""
        return getattr(self.scene.base, "renderer_rgb", RGBRenderer()).blend_background(image.to(self.device))

    def get_image_metrics_and_images(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        """Compare the protected render with the ground truth, which the returned images omit."""
        ground_truth, image = self.blend_background(batch["image"]), outputs["rgb"].to(self.device)
        metrics = {name: compute_metric(ground_truth, image) for name, compute_metric in IMAGE_METRICS.items()}
        return metrics, {
            "img": image,
            "accumulation": colormaps.apply_colormap(outputs["accumulation"]),
            "depth": colormaps.apply_depth_colormap(outputs["depth"], accumulation=outputs["accumulation"]),
        }
