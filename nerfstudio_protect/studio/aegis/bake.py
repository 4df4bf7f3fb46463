"""Distillation of a run into an upstream run that can be distributed."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from nerfstudio_protect.aegis.distillation.ray_sampler import iter_ray_batches
from nerfstudio_protect.aegis.distillation.student import Student
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult
from nerfstudio_protect.errors import EmbeddingError, InvalidArgumentError, RunError
from nerfstudio_protect.studio.aegis.config import AegisTrainerConfig
from nerfstudio_protect.studio.aegis.export import write_release
from nerfstudio_protect.studio.aegis.release_mark import FIELD_GAIN_FACTOR, MIN_READBACK_Z, ReleaseMark
from nerfstudio_protect.studio.aegis.teachers import ProtectedTeacher, Teacher, UnprotectedTeacher
from nerfstudio_protect.studio.runs import read_run
from nerfstudio_protect.studio.workarounds.tinycudann import uses_tinycudann
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.watermark.issuer import Issuer
from nerfstudio_protect.watermark.keys import Key

logger = logging.getLogger(__name__)

DEFAULT_STEP_COUNT = 1000
MAX_ROUND_COUNT = 3


@dataclass(frozen=True)
class BakeResult:
    """The evaluations of a run and of its release."""

    protected: EvaluationResult | None
    """None if the run is not protected."""
    baked: EvaluationResult
    mark_z: float | None = None
    """The z-score with which the watermark was detected in renders of the release. None without a key."""
    original: Path | None = None
    """Path of the fitted splat in the ledger's originals directory, which verification requires. None without a key."""


def bake(
    run: str | Path,
    destination: str | Path,
    steps: int = DEFAULT_STEP_COUNT,
    *,
    key: Key | None = None,
    message: str | None = None,
    payload: int | None = None,
    overwrite: bool = False,
) -> BakeResult:
    """Distill a NeRF run into a release, which opens without this plugin and contains no clean or unmarked model.

    Args:
        run: The config.yml, or its directory, of a protected run or, if `key` is given, of any NeRF run.
        destination: Directory to create.
        steps: Training steps in each of at most three rounds.
        key: Secret key from `load_key`. With it, the release has the radiance watermark and a ledger entry.
        message: Buyer identifier, from which the payload is derived. Requires `key`, and excludes `payload`.
        payload: Integer below `2 ** 64`. Requires `key`, and excludes `message`.
        overwrite: Whether to replace a `destination` that is not the same buyer's release of the same run.

    Returns:
        The evaluations of the run and of the release, and the watermark's z-score.

    Raises:
        InvalidArgumentError: `steps` is below 1, or the buyer is missing or invalid.
        OutputExistsError: `destination` must not be replaced.
        RunError: `run` cannot be opened, is unfinished, or is unprotected while `key` is None.
        ConflictingMarkError: `run` already has a watermark of `key`.
        EmbeddingError: The last round's model is too distorted, less protected than `run`, or not verifiably marked.
    """
    run, destination = Path(run), Path(destination)
    if steps < 1:
        raise InvalidArgumentError(f"steps must be at least 1, got {steps}")
    if (key is None) != (message is None and payload is None):
        raise InvalidArgumentError("a watermark requires both a key and a message or payload")
    stored_run = read_run(run)
    is_protected = isinstance(stored_run.config, AegisTrainerConfig)
    if not is_protected and key is None:
        raise RunError(f"{run} is not a protected run; protect it with ns-train aegis-nerfacto, or pass --key")
    pipeline_config = stored_run.config.pipeline
    inputs = [stored_run.config_path, stored_run.checkpoint_path, pipeline_config.datamanager.data]
    inputs = [path for path in (*inputs, getattr(pipeline_config, "base_run", None)) if path]
    mark = None
    if key is None:
        validate_output_path(destination, inputs, overwrite=overwrite)
    else:
        issuer = Issuer(key, overwrite=overwrite)
        mark = ReleaseMark(issuer, issuer.resolve_buyer(message, payload), stored_run.checkpoint_path)
        issuer.validate_output(mark.original, mark.buyer, destination, inputs)

    torch.manual_seed(0)
    teacher = (
        ProtectedTeacher(run)
        if is_protected
        else UnprotectedTeacher(run, stored_run.config.method_name, stored_run.step)
    )
    if mark is not None:
        mark.prepare_field(teacher, run)
    student, result = _distill_student(teacher, mark, steps)
    if mark is None or mark.original is None:
        transaction = atomic_write(destination, inputs, overwrite=overwrite)
    else:
        transaction = mark.issuer.commit_copy(mark.original, mark.buyer, destination, ("radiance",), inputs)
    with transaction as temp_path:
        write_release(temp_path, student.model, teacher.method_name, teacher.step, teacher.datamanager)
    if uses_tinycudann(stored_run.model_state):
        logger.warning(
            "The release opens only where tinycudann is installed. "
            "For one that opens anywhere, train the base run with --pipeline.model.implementation torch."
        )
    return result


def _distill_student(teacher: Teacher, mark: ReleaseMark | None, step_count: int) -> tuple[Student, BakeResult]:
    """Train a student in rounds, until it meets the teacher's conditions and the watermark is detected."""
    student = teacher.create_student()
    ray_batches = iter_ray_batches(teacher, teacher.train_cameras, teacher.device)
    render_target = teacher if mark is None else partial(mark.render_marked, teacher)
    for round_number in range(1, MAX_ROUND_COUNT + 1):
        student.run_distillation(render_target, ray_batches, step_count, teacher.voxel_loss)
        evaluation = teacher.evaluate_student(student)
        failures = teacher.find_failures(evaluation)
        result = BakeResult(teacher.evaluation, evaluation)
        if mark is not None and mark.original is not None:
            result = BakeResult(
                teacher.evaluation, evaluation, z := mark.measure_z_score(student, teacher), mark.original.path
            )
            if z < MIN_READBACK_Z:
                failures.append(f"the release's watermark has a z-score of {z:.1f}, below {MIN_READBACK_Z:.0f}")
                mark.gain *= FIELD_GAIN_FACTOR
        if not failures:
            return student, result
        logger.info("Round %d failed: %s", round_number, "; ".join(failures))
        teacher.prepare_next_round(evaluation)
    raise EmbeddingError(f"nothing was written, because the release failed: {'; '.join(failures)}; increase --steps")
