"""The pipeline of aegis-nerfacto: strict checkpoint loading, the training step, and the final evaluation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.pipelines.base_pipeline import VanillaPipeline
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nerfstudio_protect.aegis.budget import Budget
from nerfstudio_protect.aegis.evaluation.classification import score_models
from nerfstudio_protect.aegis.evaluation.comparison import Comparison, ReferenceRenders
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache, score_detectors
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import ImageFloat
from nerfstudio_protect.aegis.training.module import Losses, TrainingModule
from nerfstudio_protect.aegis.training.nerf_training import TRAINING_CLASSES
from nerfstudio_protect.aegis.voxels.boxes import transform_boxes
from nerfstudio_protect.aegis.voxels.grid import Boxes
from nerfstudio_protect.aegis.voxels.targets import Detector
from nerfstudio_protect.aegis.zoo import Model, load_targets, split_targets
from nerfstudio_protect.errors import InvalidArgumentError, RunError
from nerfstudio_protect.studio.aegis.datamanager import CameraDataManager
from nerfstudio_protect.studio.checkpoints import extract_model_state, load_model_state
from nerfstudio_protect.studio.runs import read_run

if TYPE_CHECKING:
    from nerfstudio_protect.studio.aegis.config import AegisPipelineConfig


class AegisPipeline(VanillaPipeline):
    """Renders a protected run, and trains it between `start_training` and `finish_training`."""

    config: AegisPipelineConfig
    datamanager: CameraDataManager
    accepts_unfinished_checkpoint = False
    """Whether `load_state_dict` accepts a checkpoint of incomplete training. Only the trainer sets this."""

    def __init__(self, config: AegisPipelineConfig, world_size: int = 1, **kwargs: Any) -> None:
        if not config.datamanager.data.exists():
            raise RunError(f"cannot find {config.datamanager.data}, the dataset with this run's cameras")
        # Without `world_size`, the base class leaves the model unwrapped. `start_training` wraps the training module.
        super().__init__(config, **kwargs)
        self.world_size = world_size

    @property
    def scene(self) -> ProtectedScene:
        return self.model.scene

    @property
    def budget(self) -> Budget:
        return self.config.create_budget()

    @property
    def train_cameras(self) -> Cameras:
        return self.datamanager.train_dataset.cameras

    @property
    def eval_cameras(self) -> Cameras:
        """The base run's evaluation cameras, or its training cameras if it has none."""
        return (self.datamanager.eval_dataset or self.datamanager.train_dataset).cameras

    @property
    def all_cameras(self) -> list[Cameras]:
        return [self.train_cameras, self.eval_cameras]

    @property
    def ground_truth_boxes(self) -> Boxes | None:
        """The user's boxes in scene coordinates."""
        outputs, boxes = self.datamanager.train_dataparser_outputs, self.config.true_boxes
        return boxes and transform_boxes(boxes, outputs.dataparser_transform, outputs.dataparser_scale)

    @functools.cached_property
    def clean_grids(self) -> VoxelGridCache:
        box = torch.tensor(self.config.box).view(2, 3) if self.config.box else self.model.scene_box.aabb
        return VoxelGridCache(self.scene.create_clean_field_sampler(), box.to(self.device, torch.float32))

    def load_targets(self) -> list[Model]:
        """Return the models that this run is trained against."""
        return load_targets(self.config.targets, self.config.label)

    def load_base_weights(self) -> None:
        """Load the base run's weights. This run's checkpoints then contain them."""
        assert self.config.base_run is not None
        base_run = read_run(self.config.base_run)
        for model in {self.scene.base, self.scene.output_model}:
            load_model_state(model, base_run.model_state, base_run.checkpoint_path)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool | None = None, assign: bool = False) -> None:
        """Load strictly. nerfstudio's version ignores missing weights, and would then render the clean scene.

        Raises:
            RunError: Weights are missing, or training is incomplete and `accepts_unfinished_checkpoint` is not set.
        """
        try:
            self.model.load_state_dict(extract_model_state(state_dict))
        except RuntimeError as error:
            raise RunError("the checkpoint does not contain the protection weights that config.yml names") from error
        if not self.accepts_unfinished_checkpoint:
            self.model.require_finished()

    def start_training(self, is_resumed: bool, step_count: int | None) -> None:
        """Sample the base model, and create the training module that `get_train_loss_dict` calls.

        Args:
            is_resumed: Whether the perturbations were loaded from a checkpoint.
            step_count: Number of steps whose expected duration to log, or None to log nothing.
        """
        self.scene.finished.fill_(False)
        self._training = TRAINING_CLASSES[self.scene.recipe.losses](
            self.scene,
            self.model.governor,
            self.budget,
            self.train_cameras,
            self.eval_cameras,
            self._load_image,
            is_resumed,
        )
        image_targets, detectors = split_targets(self.load_targets())
        objectives = []
        if detectors:
            boxes = {detector: self._get_training_boxes(detector) for detector in detectors}
            objectives += self._training.create_voxel_objectives(boxes, self.clean_grids)
        if image_targets:
            objectives += self._training.create_image_objectives(image_targets, self.config.label)
        module = TrainingModule(self.model, objectives)
        if step_count is not None:
            module.log_expected_time(step_count)
        parallel_module = DistributedDataParallel(module, find_unused_parameters=True) if self.world_size > 1 else None
        # Storing the module itself would register it as a child, and duplicate the model in checkpoints.
        self._compute_losses: Callable[[int], Losses] = (parallel_module or module).__call__

    def get_train_loss_dict(self, step: int) -> tuple[dict, Losses, dict]:
        return {}, self._compute_losses(step), {}

    def get_eval_loss_dict(self, step: int) -> tuple[dict, dict[str, Tensor], dict]:
        """Return a zero loss: the real losses depend on whole views, so they are undefined for a batch of rays."""
        return {}, {"none": torch.zeros(())}, {}

    def finish_training(self) -> EvaluationResult:
        """Calibrate the perturbations, and evaluate the targets on the evaluation cameras."""
        del self._compute_losses  # Frees the view cache.
        self.eval()
        comparison = self._training.calibrate_perturbations(
            ReferenceRenders(self.scene.render_clean, self.eval_cameras, self.device)
        )
        self.scene.finished.fill_(True)
        return self.evaluate_models(comparison, self.load_targets())

    def evaluate_models(
        self, comparison: Comparison, models: Sequence[Model], field_sampler: FieldSampler | None = None
    ) -> EvaluationResult:
        """Evaluate `models` without edits.

        Args:
            comparison: The views for image models.
            models: Image models and 3D detectors.
            field_sampler: The field for detectors. Defaults to the protected field.

        Returns:
            Render quality, and each model's accuracy before and after protection.
        """
        image_targets, detectors = split_targets(models)
        scores = score_models(image_targets, comparison, self.config.label, self.device)
        if not detectors:
            return EvaluationResult(comparison, scores)
        grids = VoxelGridCache(field_sampler or self.scene.create_field_sampler(), self.clean_grids.box)
        detections = score_detectors(detectors, self.clean_grids, grids, self.ground_truth_boxes)
        return EvaluationResult(comparison, scores, detections)

    def _get_training_boxes(self, detector: Detector) -> Boxes:
        boxes = self.clean_grids.get_ground_truth(detector, self.ground_truth_boxes)
        if not len(boxes):
            raise InvalidArgumentError(
                f"{detector.name} has no detections in the clean grid; pass --pipeline.boxes, or another --pipeline.box"
            )
        return boxes.to(self.device)

    def _load_image(self, camera_index: int) -> ImageFloat:
        return self.model.blend_background(self.datamanager.train_dataset.source_images.get_image_float32(camera_index))
