"""The two kinds of run that `bake` distills, each with the conditions that its release must meet."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from nerfstudio.cameras.rays import RayBundle
from nerfstudio.field_components.encodings import HashEncoding
from nerfstudio.models.base_model import Model
from torch import Tensor

from nerfstudio_protect.aegis.distillation.student import Student
from nerfstudio_protect.aegis.distillation.voxel_loss import VoxelDistillationLoss
from nerfstudio_protect.aegis.evaluation.comparison import Comparison, ReferenceRenders
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.aegis.evaluation.verdict import UNEDITED
from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.rays import Renderer, add_final_outputs
from nerfstudio_protect.aegis.zoo import split_targets
from nerfstudio_protect.studio.aegis.api import open_protected
from nerfstudio_protect.studio.aegis.upstream_run import open_upstream_run
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips

MIN_UNPROTECTED_PSNR = 38.0
"""Minimum PSNR in dB, over covered pixels, of the release of an unprotected run against that run."""
MAX_PSNR_LOSS = 2.0
"""Decibels by which a release may be below a protected run, if that puts it below the run's budget."""
AP_TOLERANCE = 1.0
"""AP25 points that count as equal. One true box among 300 detections can score that much."""
INITIAL_AMPLIFICATION_DB, MAX_AMPLIFICATION_DB = 1.5, 3.0
"""The perturbation is amplified before a round, because the student learns only part of it."""
TARGET_HEADROOM_DB = 0.4
MIN_VOXEL_LOG2_TABLE_SIZE = 19
"""Hash tables of nerfacto's default size have the capacity for a volume perturbation."""


class Teacher(ABC):
    """A run under distillation. Calling it renders rays.

    Args:
        pipeline: The run's pipeline, with a `CameraDataManager`.
        model: The upstream model that provides the student's initial weights.
        method_name: The nerfstudio method of `model`.
        step: The training step of `model`.
    """

    evaluation: EvaluationResult | None = None
    """The run's own result against its targets, if it has any."""
    voxel_loss: VoxelDistillationLoss | None = None

    def __init__(self, pipeline: Any, model: Model, method_name: str, step: int) -> None:
        self.pipeline, self.model, self.method_name, self.step = pipeline, model, method_name, step
        self.device, self.datamanager = pipeline.device, pipeline.datamanager
        self.train_cameras = self.datamanager.train_dataset.cameras
        self.eval_cameras = (self.datamanager.eval_dataset or self.datamanager.train_dataset).cameras

    def __call__(self, rays: RayBundle) -> dict[str, Tensor]:
        return add_final_outputs(self.model(copy.copy(rays)))

    @cached_property
    def reference(self) -> ReferenceRenders:
        return ReferenceRenders(self._get_clean_renderer(), self.eval_cameras, self.device)

    def create_student(self) -> Student:
        """Return a student with the weights of `model`, and prepare the first round."""
        model, config = self.model, self._create_student_config()
        with defer_lpips():
            new_model = config.setup(scene_box=model.scene_box, num_train_data=model.num_train_data, **model.kwargs)
        new_model.update_to_step(self.step)
        return Student(new_model, model)

    def evaluate_student(self, student: Student) -> EvaluationResult:
        """Compare `student` with the clean scene on the evaluation cameras."""
        return EvaluationResult(self.reference.compare_renders(student))

    @abstractmethod
    def find_failures(self, result: EvaluationResult) -> list[str]:
        """Return a phrase for each condition that the student with this `result` does not meet."""

    def prepare_next_round(self, result: EvaluationResult) -> None:  # noqa: B027
        """Adapt the training target to the `result` of a round that failed."""

    def _get_clean_renderer(self) -> Renderer:
        return self

    def _create_student_config(self) -> Any:
        return copy.deepcopy(self.model.config)


class UnprotectedTeacher(Teacher):
    """A run of an upstream method, which is distilled only to add a watermark."""

    def __init__(self, run: Path, method_name: str, step: int) -> None:
        pipeline = open_upstream_run(run)
        accelerate_hash_encodings(pipeline.model)
        super().__init__(pipeline, pipeline.model, method_name, step)

    def find_failures(self, result: EvaluationResult) -> list[str]:
        psnr = result.comparison.object_psnr
        return (
            [f"object PSNR is {psnr:.1f} dB, below {MIN_UNPROTECTED_PSNR:.0f}"] if psnr < MIN_UNPROTECTED_PSNR else []
        )


class ProtectedTeacher(Teacher):
    """A run of aegis-nerfacto, whose release must match its protection and, within `MAX_PSNR_LOSS`, its PSNR."""

    evaluation: EvaluationResult

    def __init__(self, run: Path) -> None:
        pipeline = open_protected(run)
        model_config = pipeline.config.model
        super().__init__(pipeline, pipeline.scene.output_model, model_config.base.method_name, model_config.base_step)
        self._targets = pipeline.load_targets()
        self.evaluation = pipeline.evaluate_models(self.reference.compare_renders(self), self._targets)

    def create_student(self) -> Student:
        student = super().create_student()
        detections = zip(split_targets(self._targets)[1], self.evaluation.detections, strict=True)
        if boxes_by_detector := {detector: score.boxes for detector, score in detections if score.after}:
            samplers = FieldSampler(self.model), FieldSampler(student.model)
            self.voxel_loss = VoxelDistillationLoss(*samplers, self.pipeline.clean_grids, boxes_by_detector)
        self._amplify_perturbation(INITIAL_AMPLIFICATION_DB)
        return student

    def evaluate_student(self, student: Student) -> EvaluationResult:
        return self.pipeline.evaluate_models(
            self.reference.compare_renders(student), self._targets, FieldSampler(student.model)
        )

    def find_failures(self, result: EvaluationResult) -> list[str]:
        headroom = self._compute_headroom(result.comparison)
        failures = [f"PSNR against the base run is {-headroom:.1f} dB below the minimum"] if headroom < 0 else []
        for expected, score in zip(self.evaluation.scores, result.scores, strict=True):
            max_correct_count, correct_count = expected.counts[UNEDITED].top1_after, score.counts[UNEDITED].top1_after
            if correct_count > max_correct_count:
                failures.append(
                    f"{score.model} is correct on {correct_count} views, expected at most {max_correct_count}"
                )
        for expected_detection, detection in zip(self.evaluation.detections, result.detections, strict=True):
            if expected_detection.after:
                expected_ap, ap = expected_detection.after[UNEDITED].ap25, detection.after[UNEDITED].ap25
                if ap > expected_ap + AP_TOLERANCE:
                    failures.append(
                        f"{detection.model} has AP25 {ap:.1f}, expected at most {expected_ap + AP_TOLERANCE:.1f}"
                    )
        return failures

    def prepare_next_round(self, result: EvaluationResult) -> None:
        decibels = self._compute_headroom(result.comparison) - TARGET_HEADROOM_DB
        decibels = max(-MAX_AMPLIFICATION_DB, min(MAX_AMPLIFICATION_DB, decibels))
        self._amplify_perturbation(decibels)
        if self.voxel_loss is not None:
            self.voxel_loss.weight *= 2**decibels

    def _get_clean_renderer(self) -> Renderer:
        return self.pipeline.scene.render_clean

    def _create_student_config(self) -> Any:
        """Enlarge the hash tables if the volume is perturbed. tinycudann's tables cannot be tiled."""
        config = super()._create_student_config()
        encodings = [module for module in self.model.modules() if isinstance(module, HashEncoding)]
        is_resizable = encodings and all(encoding.tcnn_encoding is None for encoding in encodings)
        if self.pipeline.config.model.voxels and is_resizable and hasattr(config, "log2_hashmap_size"):
            config.log2_hashmap_size = max(config.log2_hashmap_size, MIN_VOXEL_LOG2_TABLE_SIZE)
        return config

    def _compute_headroom(self, comparison: Comparison) -> float:
        """Return the decibels by which `comparison` exceeds the tighter of its frame and object PSNR limits."""
        budget, expected = self.pipeline.budget, self.evaluation.comparison
        limits = (budget.psnr, budget.object_psnr) if self.pipeline.scene.recipe.has_budget else (math.inf, math.inf)
        return min(
            comparison.psnr - min(limits[0], expected.psnr - MAX_PSNR_LOSS),
            comparison.object_psnr - min(limits[1], expected.object_psnr - MAX_PSNR_LOSS),
        )

    def _amplify_perturbation(self, decibels: float) -> None:
        if self.pipeline.scene.protection is not None:
            self.pipeline.scene.protection.gain *= 10 ** (decibels / 20)
