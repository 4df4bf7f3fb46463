"""Adversarial protection of a Gaussian splat file."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from nerfstudio_protect.aegis.budget import DEFAULT_CHROMA_PSNR, DEFAULT_PSNR, Budget, create_budget
from nerfstudio_protect.aegis.evaluation.result import EvaluationResult, evaluate_models
from nerfstudio_protect.aegis.evaluation.splat_views import compare_splats
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.recipe import ADAM_EPSILON, DEFAULT_TARGETS, Recipe
from nerfstudio_protect.aegis.targets import Target
from nerfstudio_protect.aegis.training.budget_controller import BudgetController
from nerfstudio_protect.aegis.training.calibration import compute_headroom, enforce_budget, fit_gain
from nerfstudio_protect.aegis.training.differentiable_scene import TRAINING_SHORT_SIDE
from nerfstudio_protect.aegis.training.image_objective import BudgetImageObjective, fit_targets
from nerfstudio_protect.aegis.training.module import TrainingModule
from nerfstudio_protect.aegis.training.splat_scene import SplatScene
from nerfstudio_protect.aegis.zoo import check_label, load_targets, split_targets
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import arranged_for, check_writable, read_splats, stored_files, write_splats
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.utils.progress import track_progress

TRAINING_VIEW_COUNT = 96
TRAINING_CAMERA_SEED = 1
"""Evaluation uses seed 0, so its cameras are held out."""
FORMAT_CHECK_VIEW_COUNT = 4
MIN_FORMAT_HEADROOM_DB = 1.0
"""The output format's quantization error must stay this far within the budget."""


def perturb(
    source: str | Path,
    output: str | Path,
    targets: Sequence[str] = DEFAULT_TARGETS,
    *,
    label: str | None = None,
    closeness: float = DEFAULT_PSNR,
    object_closeness: float | None = None,
    tint: float = DEFAULT_CHROMA_PSNR,
    steps: int = 0,
    overwrite: bool = False,
) -> EvaluationResult:
    """Perturb the base colors and opacities of a splat file so that image models misclassify its renders.

    Args:
        source: Path of the splat file.
        output: Path to write. Its suffix selects the format.
        targets: Names of the image models to train against, as for `aegis-nerfacto`.
        label: Class name or index of the scene's content. Defaults to each target's prediction on the clean views.
        closeness: Minimum PSNR in dB of the output's renders against the source's, over whole frames.
        object_closeness: Minimum PSNR in dB over covered pixels. Defaults to the lower of 32 and `closeness` - 6.
        tint: Minimum PSNR in dB of the error's chroma, over covered pixels.
        steps: Number of training steps. 0 selects 300 per target, plus 300.
        overwrite: Whether to replace an existing `output`.

    Returns:
        The render quality of the written file, and each target's accuracy, on held-out views.

    Raises:
        InvalidArgumentError: An argument is out of range, a target is a 3D detector, or the format of `output` is too
            lossy for the budget.
        OutputExistsError: `output` exists and `overwrite` is not set, or it is `source`, a key or a ledger.
        UnreadableFileError: `source` cannot be read.
        ModelLoadError: A target cannot be loaded.
    """
    output, budget = Path(output), create_budget(closeness, tint, object_closeness)
    if steps < 0:
        raise InvalidArgumentError(f"steps must not be negative, got {steps}")
    check_writable(output)
    input_paths = stored_files(source)
    validate_output_path(output, input_paths, overwrite=overwrite)
    splats = read_splats(source)
    image_targets = _load_image_targets([targets] if isinstance(targets, str) else targets, label)

    with tempfile.TemporaryDirectory() as directory:
        conversion = compare_splats(
            splats, _write_and_read(splats, Path(directory, output.name)), FORMAT_CHECK_VIEW_COUNT
        )
    if (headroom := compute_headroom(conversion, budget)) < MIN_FORMAT_HEADROOM_DB:
        raise InvalidArgumentError(
            f"the format of {output} leaves {headroom:.1f} dB of the quality budget before any perturbation; "
            "write a .ply file, or lower closeness and tint"
        )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        scene = train_splat_perturbation(splats, image_targets, label, budget, Recipe(steps=steps))
    gain = scene.perturbation.gain
    fit_gain(gain, lambda: compute_headroom(compare_splats(splats, scene.export_splats()), budget))
    with atomic_write(output, input_paths, overwrite=overwrite) as temp_path:
        comparison = enforce_budget(
            [gain], budget, lambda: compare_splats(splats, _write_and_read(scene.export_splats(), temp_path))
        )
    return evaluate_models(comparison, image_targets, label, gain.device)


def train_splat_perturbation(
    splats: Splats, targets: Sequence[Target], label: str | None, budget: Budget, recipe: Recipe
) -> SplatScene:
    """Train a perturbation of `splats` on the default device, and return the scene that contains it, uncalibrated."""
    device = get_default_device()
    perturbation, controller = SurfacePerturbation(recipe, camera_count=0).to(device), BudgetController().to(device)
    cameras = pick_cameras(splats, TRAINING_VIEW_COUNT, TRAINING_SHORT_SIDE, TRAINING_CAMERA_SEED)
    scene = SplatScene(splats, cameras, perturbation)
    scene.fit_domain(perturbation)
    objectives = [
        BudgetImageObjective(scene, perturbation, target, controller, budget)
        for target in fit_targets(scene, targets, label)
    ]
    module = TrainingModule(perturbation, objectives)
    step_count = recipe.get_step_count(len(targets), has_image_targets=True)
    module.log_expected_time(step_count)
    optimizer = torch.optim.Adam(module.parameters(), recipe.learning_rate, eps=ADAM_EPSILON, fused=True)
    scheduler = create_lr_scheduler(optimizer, step_count)
    for step in track_progress(range(step_count), "Training"):
        optimizer.zero_grad()
        torch.stack(list(module(step).values())).sum().backward()
        optimizer.step()
        scheduler.step()
    return scene


def _write_and_read(splats: Splats, path: Path) -> Splats:
    write_splats(arranged_for(splats, path), path)
    return read_splats(path)


def _load_image_targets(names: Sequence[str], label: str | None) -> list[Target]:
    if not names:
        raise InvalidArgumentError("targets must name at least one model")
    image_targets, detectors = split_targets(load_targets(names, label))
    if detectors:
        raise InvalidArgumentError(f"the target {detectors[0].name} is a 3D detector, which requires a NeRF")
    check_label(image_targets, label)
    return image_targets
