"""The config classes of splatfacto-ngsmarker. Their paths and fields are stored in config.yml.

Every nerfstudio command imports this module, so each class imports its implementation only in `setup`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanagerConfig
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import ExponentialDecaySchedulerConfig
from nerfstudio.models.splatfacto import SplatfactoModelConfig
from nerfstudio.pipelines.base_pipeline import VanillaPipelineConfig

from nerfstudio_protect.studio.config import RelocatableTrainerConfig

METHOD_NAME = "splatfacto-ngsmarker"
DEFAULT_STEP_COUNT = 30_000


@dataclass
class NgsMarkerModelConfig(SplatfactoModelConfig):
    """Splatfacto with a watermark in its parameters."""

    key: Path | None = None
    """Path of a key file from `ns-protect keygen`. The run stores only this path."""
    message: str | None = None
    """Buyer identifier, from which the payload is derived. It is recorded in the key's ledger."""
    payload: str | None = None
    """16 hexadecimal digits to embed instead of a message."""
    mark_steps: int = 1000
    """Number of final steps that reduce the watermark's distortion; at most a tenth of a new run's steps."""
    unmarked: bool = False
    """Train without a watermark or a key. Mark the result for each buyer with --pipeline.base-run."""

    def setup(self, **arguments: Any) -> Any:
        from nerfstudio_protect.studio.ngsmarker.model import NgsMarkerModel

        return NgsMarkerModel(self, **arguments)


@dataclass
class NgsMarkerDataManagerConfig(FullImageDatamanagerConfig):
    """A full-image data manager for any device."""

    def setup(self, **arguments: Any) -> Any:
        from nerfstudio_protect.studio.ngsmarker.datamanager import create_datamanager

        return create_datamanager(self, **arguments)


@dataclass
class NgsMarkerPipelineConfig(VanillaPipelineConfig):
    """The data manager and the model."""

    datamanager: NgsMarkerDataManagerConfig = field(default_factory=NgsMarkerDataManagerConfig)
    """The dataset."""
    model: NgsMarkerModelConfig = field(default_factory=NgsMarkerModelConfig)
    """The splat and its watermark."""
    base_run: Path | None = None
    """The config.yml of a finished splatfacto run to mark, whose dataset and config are used. It is not modified."""
    base_checkpoint: tyro.conf.Suppress[Path | None] = None
    """The checkpoint of `base_run`. It is set when the base run's config is copied."""


@dataclass
class FusedAdamConfig(AdamOptimizerConfig):
    """Adam with a fused kernel, which is several times faster on a CPU."""

    fused: bool = True
    """Passed to torch.optim.Adam."""


@dataclass
class NgsMarkerTrainerConfig(RelocatableTrainerConfig):
    """A run of splatfacto-ngsmarker."""

    pipeline: NgsMarkerPipelineConfig = field(default_factory=NgsMarkerPipelineConfig)
    """The data manager and the model."""

    def resolve_config(self) -> None:
        from nerfstudio_protect.studio.ngsmarker.config_resolution import resolve_config

        resolve_config(self)

    def setup(self, **arguments: Any) -> Any:
        from nerfstudio_protect.studio.ngsmarker.trainer import NgsMarkerTrainer

        return NgsMarkerTrainer(self, **arguments)


def _create_optimizer_config(
    learning_rate: float, final_learning_rate: float | None = None, warmup_steps: int = 0
) -> dict[str, Any]:
    scheduler = ExponentialDecaySchedulerConfig(
        lr_final=final_learning_rate, max_steps=DEFAULT_STEP_COUNT, warmup_steps=warmup_steps, lr_pre_warmup=0
    )
    return {
        "optimizer": FusedAdamConfig(lr=learning_rate, eps=1e-15),
        "scheduler": scheduler if final_learning_rate else None,
    }


def create_default_config() -> NgsMarkerTrainerConfig:
    """Create a config with the schedule and the learning rates of upstream splatfacto."""
    datamanager = NgsMarkerDataManagerConfig(
        dataparser=NerfstudioDataParserConfig(load_3D_points=True), cache_images_type="uint8"
    )
    return NgsMarkerTrainerConfig(
        method_name=METHOD_NAME,
        steps_per_eval_image=100,
        steps_per_eval_batch=0,
        steps_per_save=2000,
        steps_per_eval_all_images=1000,
        max_num_iterations=DEFAULT_STEP_COUNT,
        pipeline=NgsMarkerPipelineConfig(datamanager=datamanager),
        optimizers={
            "means": _create_optimizer_config(1.6e-4, 1.6e-6),
            "features_dc": _create_optimizer_config(0.0025),
            "features_rest": _create_optimizer_config(0.0025 / 20),
            "opacities": _create_optimizer_config(0.05),
            "scales": _create_optimizer_config(0.005),
            "quats": _create_optimizer_config(0.001),
            "camera_opt": _create_optimizer_config(1e-4, 5e-7, warmup_steps=1000),
            "bilateral_grid": _create_optimizer_config(2e-3, 1e-4, warmup_steps=1000),
        },
        # The viewer has no login, and renders the unmarked scene until the last steps.
        viewer=ViewerConfig(num_rays_per_chunk=1 << 15, websocket_host="127.0.0.1"),
        vis="viewer",
    )
