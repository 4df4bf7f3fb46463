"""The Python API for protecting, opening and auditing runs."""

from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from nerfstudio_protect.aegis.evaluation.audit import Audit, run_audit
from nerfstudio_protect.aegis.evaluation.classification import EDITED_VIEW_COUNT
from nerfstudio_protect.aegis.evaluation.comparison import EVALUATION_VIEW_COUNT
from nerfstudio_protect.aegis.evaluation.edits import EDIT_NAMES, check_edit_names
from nerfstudio_protect.aegis.evaluation.transfer_models import DEFAULT_DETECTORS, select_default_transfer_models
from nerfstudio_protect.aegis.models.encoders import ImageEncoder
from nerfstudio_protect.aegis.models.gallery import read_gallery
from nerfstudio_protect.aegis.zoo import check_label, load_targets, split_targets
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.studio.aegis.audit_inputs import load_protected_pipeline, open_audit_inputs
from nerfstudio_protect.studio.aegis.config import AegisPipelineConfig, create_default_config
from nerfstudio_protect.studio.aegis.pipeline import AegisPipeline
from nerfstudio_protect.studio.aegis.trainer import AegisTrainer

MIN_ORIGINAL_PSNR = 15.0
"""Below this PSNR over covered pixels, `original` is another scene, from which any scene would seem protected."""


def protect(base_run: str | Path, output_dir: str | Path, steps: int = 0, **settings: Any) -> AegisTrainer:
    """Protect a trained NeRF, as `ns-train aegis-nerfacto` does.

    Args:
        base_run: The NeRF's config.yml, or its directory.
        output_dir: Directory under which the new run is created.
        steps: Number of training steps. 0 selects the default for the targets.
        **settings: The `--pipeline` options, which are the fields of `AegisPipelineConfig`.

    Returns:
        The trainer, with the run's directory in `base_dir` and the final evaluation in `check`.

    Raises:
        InvalidArgumentError: A setting is unknown or out of range.
        ModelLoadError: A target cannot be loaded.
        RunError: `base_run` is not a readable NeRF run.
    """
    if unknown_names := sorted(settings.keys() - {field.name for field in fields(AegisPipelineConfig)}):
        raise InvalidArgumentError(f"{unknown_names[0]!r} is not a --pipeline option of aegis-nerfacto")
    for name in settings.keys() & {"targets", "preset"}:
        settings[name] = _to_names(settings[name])
    if settings.get("boxes") is not None:
        settings["boxes"] = Path(settings["boxes"])
    config = create_default_config()
    config.pipeline = AegisPipelineConfig(base_run=Path(base_run), **settings)
    config.output_dir, config.max_num_iterations = Path(output_dir), steps
    config.vis = "none"  # type: ignore[assignment]  # TensorBoard's thread would outlive the call.
    # nerfstudio's timestamp has a resolution of one second, so two calls could share a directory.
    config.timestamp = f"{datetime.now():%Y-%m-%d_%H%M%S_%f}"
    config.set_timestamp()
    config.save_config()
    torch.manual_seed(config.machine.seed)
    trainer = config.setup()
    trainer.setup()
    trainer.train()
    return trainer


def open_protected(run: str | Path) -> AegisPipeline:
    """Load a protected run.

    Args:
        run: The run's config.yml, or its directory.

    Returns:
        The pipeline in evaluation mode on the default device. Its `scene` renders rays.

    Raises:
        RunError: `run` is not a finished protected run, or its dataset is missing.
    """
    return load_protected_pipeline(run)


def audit(
    run: str | Path,
    models: Sequence[str] | None = None,
    label: str | None = None,
    views: int = EVALUATION_VIEW_COUNT,
    boxes: str | Path | None = None,
    *,
    original: str | Path | None = None,
    targets: Sequence[str] = (),
    edits: Sequence[str] = EDIT_NAMES,
    edited_views: int = EDITED_VIEW_COUNT,
    gallery: Sequence[str | Path] = (),
) -> Audit:
    """Measure a protected scene's quality, and the accuracy of models on it.

    Args:
        run: A protected run or a baked run (its config.yml or its directory), or a splat file.
        models: Names of the models to evaluate in addition to the targets. The default is unseen image models of
            four families, unless all targets are 3D detectors; and 3D detectors if a target is one or with `boxes`.
        label: Class name of the scene's content, with comma-separated synonyms. Defaults to the run's label, or else
            to the answer that the models agree on.
        views: Maximum number of held-out views.
        boxes: JSON file of ground-truth boxes, which replace the run's.
        original: For a baked run, its base run or its protected run. For a splat file, the unprotected file.
        targets: Names of the targets of training, where no protected run records them.
        edits: The edits to apply before image models.
        edited_views: Maximum number of views for each edit and for slow models.
        gallery: Images of other scenes, or directories of them, among which image encoders retrieve.

    Returns:
        The measurements and the verdicts.

    Raises:
        InvalidArgumentError: An argument is out of range, or `original` is missing or is another scene.
        ModelLoadError: A model cannot be loaded.
        RunError: A run cannot be opened.
        UnreadableFileError: A splat file, `boxes` or a gallery image cannot be read.
    """
    for name, count in {"views": views, "edited_views": edited_views}.items():
        if count < 1:
            raise InvalidArgumentError(f"{name} must be at least 1, got {count}")
    check_edit_names(edits := _to_names(edits))
    gallery_images = read_gallery(_to_names(gallery))
    inputs = open_audit_inputs(Path(run), Path(original) if original else None, views, Path(boxes) if boxes else None)
    target_names, label = [*inputs.target_names, *_to_names(targets)], label or inputs.label
    trained_models = load_targets(target_names, label)
    check_label(trained_models, label)
    if models is None:
        image_targets, detectors = split_targets(trained_models)
        models = select_default_transfer_models(target_names) if image_targets or not detectors else []
        models = [*models, *(DEFAULT_DETECTORS if detectors or boxes else ())]
    all_models = load_targets([*target_names, *_to_names(models)], label)
    if not all_models:
        raise InvalidArgumentError(f"models is empty, and {run} records no target; specify at least one model")
    if gallery_images:
        all_models = [
            model.with_gallery(gallery_images) if isinstance(model, ImageEncoder) else model for model in all_models
        ]
    if original and (psnr := inputs.pair.comparison.object_psnr) < MIN_ORIGINAL_PSNR:
        raise InvalidArgumentError(
            f"{original} is not the original of {run}: their renders have a PSNR of {psnr:.1f} dB over covered pixels"
        )
    return run_audit(inputs.pair, all_models, {model.name for model in trained_models}, label, edits, edited_views)


def _to_names(value: str | Path | Sequence[str | Path]) -> tuple[str, ...]:
    """Treat a single string as one name, and not as a sequence of characters."""
    return (str(value),) if isinstance(value, str | Path) else tuple(map(str, value))
