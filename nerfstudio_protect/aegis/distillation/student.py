"""Distillation of a renderer into an upstream model, which then has no separate perturbation to remove."""

import copy
from collections.abc import Iterator

import torch
from jaxtyping import Float
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.field_components.encodings import HashEncoding
from nerfstudio.models.base_model import Model
from torch import Tensor, nn
from torch.nn import functional

from nerfstudio_protect.aegis.budget import extract_chroma
from nerfstudio_protect.aegis.distillation.voxel_loss import VoxelDistillationLoss
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.fields.protected_scene import prepare_for_fine_tuning
from nerfstudio_protect.aegis.rays import Renderer, add_final_outputs
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.utils.progress import track_progress

GRID_LEARNING_RATE, MLP_LEARNING_RATE = 0.005, 0.001
WARMUP_STEPS = 30
CHROMA_WEIGHT, OPACITY_WEIGHT = 3.0, 0.1
INITIAL_NOISE_RATIO = 0.002
"""Noise on each initial weight relative to its tensor's RMS, so that no untrained weight equals the source's."""


class Student:
    """An upstream model under distillation. Calling it renders rays.

    Args:
        model: A new model of the same class as `source_model`. It may have larger hash tables.
        source_model: Provides the initial weights and the device.
    """

    def __init__(self, model: Model, source_model: Model) -> None:
        self.model = model.to(source_model.device)
        state = source_model.state_dict()
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, HashEncoding) and module.tcnn_encoding is None:
                # A cell's index is the low bits of its hash, so a tiled table encodes the same field.
                levels = state[f"{name}.hash_table"].unflatten(0, (module.num_levels, -1))
                tiled_levels = levels.repeat(1, module.hash_table_size // levels.shape[1], 1)
                state[f"{name}.hash_table"] = tiled_levels.flatten(0, 1)
        model.load_state_dict(state)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * INITIAL_NOISE_RATIO * parameter.square().mean().sqrt())
        accelerate_hash_encodings(prepare_for_fine_tuning(model))

    def __call__(self, rays: RayBundle) -> dict[str, Tensor]:
        return add_final_outputs(self.model(copy.copy(rays)))

    def run_distillation(
        self,
        render_target: Renderer,
        ray_batches: Iterator[RayBundle],
        step_count: int,
        voxel_loss: VoxelDistillationLoss | None = None,
    ) -> None:
        """Fit the model to `render_target` on `step_count` of `ray_batches`, and minimize `voxel_loss` if given."""
        optimizer = self._create_optimizer()
        scheduler = create_lr_scheduler(optimizer, step_count, WARMUP_STEPS)
        for step in track_progress(range(step_count), "Baking"):
            rays = next(ray_batches)
            with torch.no_grad():
                targets = render_target(rays)
            loss = _compute_render_loss(self(rays), targets)
            if voxel_loss is not None:
                loss = loss + voxel_loss.compute_loss(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

    def _create_optimizer(self) -> torch.optim.Adam:
        mlp_parameters = {parameter for mlp in filter(_is_mlp, self.model.modules()) for parameter in mlp.parameters()}
        trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {
                "params": [parameter for parameter in trainable_parameters if (parameter in mlp_parameters) == is_mlp],
                "lr": rate,
            }
            for is_mlp, rate in ((False, GRID_LEARNING_RATE), (True, MLP_LEARNING_RATE))
        ]
        return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)


def _compute_render_loss(outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> Float[Tensor, ""]:
    error = outputs["rgb"] - targets["rgb"]
    loss = error.square().mean() + CHROMA_WEIGHT * extract_chroma(error).square().mean()
    loss = loss + OPACITY_WEIGHT * functional.mse_loss(outputs["accumulation"], targets["accumulation"])
    if "rgb_coarse" in outputs:  # Without this term, the coarse network would still render the source scene.
        loss = loss + functional.mse_loss(outputs["rgb_coarse"], targets["rgb_coarse"])
    return loss


def _is_mlp(module: nn.Module) -> bool:
    """tinycudann's `NetworkWithInputEncoding` stores a grid and an MLP in one tensor, which counts as a grid."""
    return isinstance(module, nn.Linear) or type(module).__qualname__ == "Network"
