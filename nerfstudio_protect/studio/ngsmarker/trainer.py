"""The trainer of splatfacto-ngsmarker: it embeds the watermark before the final steps, and verifies it after them."""

from __future__ import annotations

import copy
import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.engine.optimizers import AdamOptimizerConfig, Optimizers
from nerfstudio.utils.comms import is_main_process

from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.splats.raster.types import MIN_ALPHA
from nerfstudio_protect.splats.render import to_render_arrays
from nerfstudio_protect.studio.checkpoints import (
    extract_model_state,
    get_checkpoint_name,
    load_model_state,
    read_checkpoint,
)
from nerfstudio_protect.studio.ngsmarker.config_resolution import (
    UNMARKED_STEP,
    find_resume_checkpoint,
    load_key_and_payload,
)
from nerfstudio_protect.studio.ngsmarker.model import NgsMarkerModel
from nerfstudio_protect.studio.trainer import AtomicCheckpointTrainer
from nerfstudio_protect.studio.workarounds.splat_replicas import average_gradients, synchronize_replicas
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.watermark.formatting import format_p_value
from nerfstudio_protect.watermark.issuer import Issuer, Original
from nerfstudio_protect.watermark.radiance.field import add_radiance_mark
from nerfstudio_protect.watermark.refinement.lattice_guide import LatticeGuide, copy_carriers
from nerfstudio_protect.watermark.schemes import confirm_mark
from nerfstudio_protect.watermark.seeds import derive_seeds

if TYPE_CHECKING:
    from nerfstudio_protect.studio.ngsmarker.config import NgsMarkerTrainerConfig

logger = logging.getLogger(__name__)

EXPORT_NAME = "splat.ply"
FINAL_LEARNING_RATES = {"scales": 2e-3, "opacities": 1.2e-2, "features_dc": 4e-3, "quats": 3e-4, "features_rest": 2e-4}
"""Learning rates for the steps after the watermark is embedded. Positions and camera poses are frozen."""
FINAL_EPSILON = 3e-4
"""Adam's epsilon for errors that are summed over pixels. It suppresses updates of nearly invisible Gaussians."""
FINAL_WARMUP_STEPS = 15


class NgsMarkerTrainer(AtomicCheckpointTrainer):
    """Trains on the images until the mark step, and then on renders of that state with the radiance field added."""

    config: NgsMarkerTrainerConfig
    _original: Original

    @property
    def model(self) -> NgsMarkerModel:
        return self.pipeline.model

    def setup(self, *arguments: Any, **options: Any) -> None:
        model_config = self.config.pipeline.model
        if not model_config.unmarked:
            key, payload = load_key_and_payload(model_config)
            # `resolve_config` has applied the overwrite policy to the whole run directory.
            self._issuer = Issuer(key, overwrite=True)
            self._buyer = self._issuer.resolve_buyer(model_config.message, None if model_config.message else payload)
        super().setup(*arguments, **options)
        self.pipeline.datamanager.validate_training_data(self.model.means)  # type: ignore[operator]
        if self.world_size > 1:
            synchronize_replicas(self.pipeline)

        step_count, final_step_count = self.config.max_num_iterations, model_config.mark_steps
        if self.config.pipeline.base_run is None:
            final_step_count = min(final_step_count, max(1, step_count // 10))
        else:
            step_count, final_step_count = 0, min(final_step_count, step_count)
        self._mark_step = max(step_count - final_step_count, self._start_step)
        if self.model.is_marked:
            self._mark_step = int(self.model.marked_at)
        self._end_step = max(step_count, self._mark_step + final_step_count)
        if model_config.unmarked and step_count:
            self._end_step = step_count
        # The parameters need `final_step_count` steps to converge after the last densification or opacity reset.
        self.model.strategy.refine_stop_iter = min(model_config.stop_split_at, self._mark_step - final_step_count)
        self.callbacks += [
            TrainingCallback([TrainingCallbackLocation.BEFORE_TRAIN_ITERATION], self._start_final_steps),
            TrainingCallback([TrainingCallbackLocation.AFTER_TRAIN], self._export_copy),
        ]

    def setup_optimizers(self) -> Optimizers:
        return average_gradients(super().setup_optimizers())

    def train(self) -> None:
        # The base class adds `max_num_iterations` to the step of the loaded checkpoint.
        self.config = copy.copy(self.config)
        self.config.max_num_iterations = max(0, self._end_step - self._start_step)
        self._start_final_steps(self._start_step)
        super().train()

    def _load_checkpoint(self) -> None:
        """Load the weights, and then recreate the optimizers, because loading replaces the parameter objects."""
        resume_path = find_resume_checkpoint(self.config)
        if (path := resume_path or self.config.pipeline.base_checkpoint) is None:
            return
        checkpoint = read_checkpoint(path)
        load_model_state(self.model, extract_model_state(checkpoint["pipeline"]), path)
        # A checkpoint of format 1 has no saved original and no radiance field, so it is marked again.
        if resume_path is None or not self.model.original_sha256.any():
            self.model.marked_at.fill_(UNMARKED_STEP)
        self.step = checkpoint["step"]
        self._start_step = self.step + 1
        self.optimizers = self.setup_optimizers()
        self.optimizers.load_optimizers(checkpoint.get("optimizers", {}))
        for scheduler in self.optimizers.schedulers.values():
            scheduler.last_epoch = self.step
            scheduler.step()
        logger.info("Continuing from %s", path)

    def _start_final_steps(self, step: int) -> None:
        """At the mark step, or on resuming after it, embed the watermark and switch the loss and the optimizers."""
        model = self.model
        if model.config.unmarked or step < self._mark_step or model.guide is not None:
            return
        key, payload = self._issuer.key, self._buyer.payload
        if not model.is_marked:
            self._embed_mark(step)
        self._original = self._issuer.get_saved_original(bytes(model.original_sha256.tolist()).hex())
        if is_main_process():
            self._issuer.reserve_entry(self._original, self._buyer, self.base_dir / EXPORT_NAME)
        target = add_radiance_mark(
            read_splats(self._original.path), self._original.sha256, derive_seeds(key, [payload])
        )
        model.target_gaussians = to_render_arrays(target, np.zeros(3)).map(partial(torch.tensor, device=self.device))
        model.guide = LatticeGuide(model.copy_splats(), key, self.device)
        self.optimizers = self._create_final_optimizers(max(1, self._end_step - step))

    def _embed_mark(self, step: int) -> None:
        """Save the current Gaussians beside the ledger as the original, and write both layers into the parameters."""
        splats = self.model.copy_splats()
        original = self._issuer.save_original(splats)
        marked_splats = self._issuer.mark_scene(splats, original, self._buyer).splats
        confirm_mark(marked_splats, self._issuer.key, self._buyer.payload, "the scene")
        with self.model.edit_gaussians() as gaussians:
            copy_carriers(gaussians, marked_splats)
        self.model.marked_at.fill_(step)
        self.model.original_sha256.copy_(torch.tensor(list(bytes.fromhex(original.sha256))))

    def _create_final_optimizers(self, step_count: int) -> Optimizers:
        configs = {
            name: {"optimizer": AdamOptimizerConfig(lr=learning_rate, eps=FINAL_EPSILON), "scheduler": None}
            for name, learning_rate in FINAL_LEARNING_RATES.items()
        }
        optimizers = Optimizers(configs, {name: [self.model.gauss_params[name]] for name in configs})
        for name, optimizer in optimizers.optimizers.items():
            optimizers.schedulers[name] = create_lr_scheduler(optimizer, step_count, FINAL_WARMUP_STEPS, "linear")
        return average_gradients(optimizers)

    def _export_copy(self, step: int) -> None:
        """Export the saved checkpoint as ns-export does, read the watermark back, and record the file in the ledger."""
        if not is_main_process():
            return
        if self.model.guide is None:
            hint = "" if self.model.config.unmarked else " Training stopped before the mark step; resume it."
            logger.warning("This run contains NO MARK.%s", hint)
            return
        splats, output = read_splats(self.checkpoint_dir / get_checkpoint_name(step)), self.base_dir / EXPORT_NAME
        splats = replace(splats, antialiased=self.model.config.rasterize_mode == "antialiased")
        visible_splats = splats.take(splats.get_finite_mask() & (splats.opacities >= MIN_ALPHA))
        with self._issuer.commit_copy(self._original, self._buyer, output) as temp_path:
            match = self._issuer.write_copy(visible_splats, temp_path, self._buyer, output).match
        logger.info("The mark %s was read back from %s. %s", match.payload_hex, output, format_p_value(match))
        logger.info("Keep the unmarked original %s: verifying images and videos requires it.", self._original.path)
