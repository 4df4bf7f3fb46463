"""The configs of aegis-nerfacto. config.yml names these classes, so their paths and fields are a stored format.

Every nerfstudio command imports this module, so it imports the classes that it configures only on use. Those import
this module only for type checking.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import tyro
from nerfstudio.configs.base_config import LoggingConfig, MachineConfig, ViewerConfig
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManagerConfig
from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.models.base_model import ModelConfig
from nerfstudio.pipelines.base_pipeline import VanillaPipelineConfig

from nerfstudio_protect.aegis.budget import DEFAULT_CHROMA_PSNR, DEFAULT_PSNR, Budget, create_budget
from nerfstudio_protect.aegis.recipe import ADAM_EPSILON, DEFAULT_TARGETS, Recipe
from nerfstudio_protect.studio.aegis.datamanager import CameraDataManager
from nerfstudio_protect.studio.config import RelocatableTrainerConfig


@dataclass
class AegisModelConfig(ModelConfig):
    """Derived from the base run and the presets, so that a protected run opens without either."""

    base: Any = None
    """The base run's TrainerConfig."""
    base_step: int = 0
    """Step of the base run's checkpoint, on which some models' parameter shapes depend."""
    recipe: Recipe = field(default_factory=Recipe)
    """Architecture and training settings of the protection."""
    views: bool = True
    """Whether any target is an image model."""
    voxels: bool = False
    """Whether any target is a 3D detector."""

    @property
    def sdf_field(self) -> Any:
        """The base model's SDF config, which ns-export marching-cubes requires."""
        return self.base.pipeline.model.sdf_field

    def setup(self, **kwargs: Any) -> Any:
        from nerfstudio_protect.studio.aegis.model import AegisModel

        return AegisModel(self, **kwargs)


@dataclass
class AegisPipelineConfig(VanillaPipelineConfig):
    """The scene to protect, the target models, and the quality budget."""

    base_run: Path | None = None
    """config.yml of the trained NeRF to protect."""
    targets: tuple[str, ...] = DEFAULT_TARGETS
    """Target models: timm names or directories, hf:NAME, clip:ARCHITECTURE/WEIGHTS, detector:NAME, module:function."""
    label: str | None = None
    """Class name or index of the scene's content. Defaults to each target's prediction on the clean views."""
    closeness: float = DEFAULT_PSNR
    """Minimum PSNR in dB of protected renders against the base run's, over whole frames."""
    object_closeness: float | None = None
    """Minimum PSNR in dB over the pixels that the scene covers. Defaults to the lower of 32 and closeness - 6."""
    tint: float = DEFAULT_CHROMA_PSNR
    """Minimum PSNR in dB of the error's chroma, over the pixels that the scene covers."""
    boxes: Path | None = None
    """For detectors: JSON file of ground-truth boxes. Defaults to each detector's output on the clean grid."""
    box: tuple[float, float, float, float, float, float] | None = None
    """For detectors: minimum and maximum corner of the voxel grid. Defaults to the scene box."""
    true_boxes: tyro.conf.Suppress[Any] = None
    """The content of `boxes`, so that the run opens without that file."""
    preset: tuple[str, ...] = ()
    """Presets to apply to the default recipe in order: names (paper, adv-ft, ...) or TOML files."""
    minutes: float | None = None
    """Train for this many minutes instead of a fixed number of steps."""
    datamanager: tyro.conf.Suppress[Any] = field(
        default_factory=lambda: VanillaDataManagerConfig(_target=CameraDataManager)
    )
    """Receives the base run's data parser."""
    model: tyro.conf.Suppress[Any] = field(default_factory=AegisModelConfig)
    """Receives the base run's config."""

    def create_budget(self) -> Budget:
        """Return the validated quality budget."""
        return create_budget(self.closeness, self.tint, self.object_closeness)

    def setup(self, **kwargs: Any) -> Any:
        from nerfstudio_protect.studio.aegis.pipeline import AegisPipeline

        return AegisPipeline(self, **kwargs)


@dataclass
class AegisTrainerConfig(RelocatableTrainerConfig):
    """A run of aegis-nerfacto."""

    method_name: str | None = "aegis-nerfacto"
    """Method name."""
    pipeline: AegisPipelineConfig = field(default_factory=AegisPipelineConfig)
    """The scene to protect, the target models, and the quality budget."""
    max_num_iterations: int = 0
    """Number of steps. With 0, a new run uses its recipe's step count, and a resumed run its remaining steps."""
    planned_steps: tyro.conf.Suppress[int] = 0
    """The step at which training ends."""

    def resolve_config(self) -> None:
        from nerfstudio_protect.studio.aegis.config_resolution import resolve_config

        resolve_config(self)

    def print_to_terminal(self) -> None:
        """Print nothing: the embedded base config is hundreds of lines long, and config.yml contains it."""

    def setup(self, **kwargs: Any) -> Any:
        from nerfstudio_protect.studio.aegis.trainer import AegisTrainer

        return AegisTrainer(self, **kwargs)


def create_default_config() -> AegisTrainerConfig:
    """Return the method's defaults. The trainer sets the learning rate, and evaluates once after training."""
    return AegisTrainerConfig(
        optimizers={"protection": {"optimizer": AdamOptimizerConfig(eps=ADAM_EPSILON), "scheduler": None}},
        machine=MachineConfig(device_type="cuda" if torch.cuda.device_count() else "cpu"),
        logging=LoggingConfig(steps_per_log=50, profiler="none"),
        viewer=ViewerConfig(quit_on_train_completion=True),
        vis="tensorboard",
        steps_per_save=200,
        steps_per_eval_batch=0,
        steps_per_eval_image=0,
        steps_per_eval_all_images=0,
    )
