"""Loading of an audit's inputs: a protected run, a baked run and its original, or two splat files."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from nerfstudio.pipelines.base_pipeline import VanillaPipeline

from nerfstudio_protect.aegis.evaluation.nerf_views import NerfPair, NerfSource
from nerfstudio_protect.aegis.evaluation.scene_pair import ScenePair
from nerfstudio_protect.aegis.evaluation.splat_views import SplatPair
from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.rays import Renderer, add_final_outputs
from nerfstudio_protect.aegis.voxels.boxes import read_boxes, transform_boxes
from nerfstudio_protect.errors import InvalidArgumentError, RunError
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.studio.aegis.config import AegisTrainerConfig
from nerfstudio_protect.studio.aegis.pipeline import AegisPipeline
from nerfstudio_protect.studio.aegis.upstream_run import open_upstream_run
from nerfstudio_protect.studio.runs import get_config_path, read_config, read_run
from nerfstudio_protect.utils.device import get_default_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditInputs:
    pair: ScenePair
    target_names: Sequence[str] = ()
    """The targets of training, if a protected run records them."""
    label: str | None = None


def load_protected_pipeline(run: str | Path) -> AegisPipeline:
    """Implement `api.open_protected`."""
    stored_run = read_run(run)
    if not isinstance(stored_run.config, AegisTrainerConfig):
        raise RunError(f"{run} is not a protected run; create one with ns-train aegis-nerfacto")
    stored_run.config.relocate_run(stored_run.config_path)
    pipeline = stored_run.config.pipeline.setup(device=get_default_device(), test_mode="test")
    pipeline.load_pipeline({f"_model.{name}": value for name, value in stored_run.model_state.items()}, stored_run.step)
    return pipeline.eval()


def open_audit_inputs(scene: Path, original: Path | None, view_count: int, boxes: Path | None) -> AuditInputs:
    """Open `scene` and `original`. The arguments are those of `api.audit`."""
    if not scene.exists():
        raise InvalidArgumentError(f"{scene} does not exist; expected a protected run, a baked run or a splat file")
    is_run = _is_run(scene)
    if is_run and isinstance(read_config(scene), AegisTrainerConfig):
        if original is not None:
            raise InvalidArgumentError(f"{scene} is a protected run, which contains its original; omit --original")
        pipeline = load_protected_pipeline(scene)
        protected = NerfSource(pipeline.scene, pipeline.scene.create_field_sampler)
        return _create_nerf_inputs(pipeline, protected, view_count, boxes, pipeline.scene.render_sensitivity)
    if original is None:
        raise InvalidArgumentError(f"{scene} is not a protected run; specify the unprotected scene with --original")
    if original.exists() and _is_run(original) != is_run:
        raise InvalidArgumentError(f"{scene} and --original {original} must both be runs or both be splat files")
    if not is_run:
        return AuditInputs(SplatPair(read_splats(original), read_splats(scene), view_count))
    is_protected_run = isinstance(read_config(original), AegisTrainerConfig)
    source = load_protected_pipeline(original) if is_protected_run else open_upstream_run(original)
    return _create_nerf_inputs(source, _wrap_upstream_model(open_upstream_run(scene)), view_count, boxes)


def _is_run(path: Path) -> bool:
    config_path = get_config_path(path)
    return config_path.suffix.lower() in (".yml", ".yaml") and config_path.is_file()


def _wrap_upstream_model(pipeline: VanillaPipeline) -> NerfSource:
    model = pipeline.model
    accelerate_hash_encodings(model)
    return NerfSource(lambda rays: add_final_outputs(model(rays)), functools.partial(FieldSampler, model))


def _create_nerf_inputs(
    source: VanillaPipeline,
    protected: NerfSource,
    view_count: int,
    boxes: Path | None,
    sensitivity: Renderer | None = None,
) -> AuditInputs:
    """`source` is a protected or an upstream run, which provides the clean scene and the cameras."""
    if isinstance(source, AegisPipeline):
        original = NerfSource(source.scene.render_clean, source.scene.create_clean_field_sampler)
        grid_box, ground_truth = source.clean_grids.box, source.ground_truth_boxes
        target_names, label = source.config.targets, source.config.label
    else:
        original = _wrap_upstream_model(source)
        grid_box, ground_truth = source.model.scene_box.aabb.to(source.device, torch.float32), None
        target_names, label = (), None
    datamanager: Any = source.datamanager
    if boxes is not None:
        outputs = datamanager.train_dataparser_outputs
        ground_truth = transform_boxes(read_boxes(boxes), outputs.dataparser_transform, outputs.dataparser_scale)
    cameras = datamanager.train_dataset.cameras, (datamanager.eval_dataset or datamanager.train_dataset).cameras
    if torch.equal(cameras[0].camera_to_worlds, cameras[1].camera_to_worlds):
        logger.warning("The run has no held-out cameras. Results on its training cameras overstate the protection.")
    pair = NerfPair(original, protected, *cameras, view_count, source.device, grid_box, ground_truth, sensitivity)
    return AuditInputs(pair, target_names, label)
