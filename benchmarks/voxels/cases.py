"""The measurements of benchmarks.voxels. Each writes to its own directory, and returns a result for JSON."""

import contextlib
import functools
import time
from unittest import mock

import torch
from PIL import Image

from benchmarks.common import cache_first_result, get_data_directory
from benchmarks.nerf.commands import get_base_run
from benchmarks.voxels.room_nerfs import train_room_nerf
from nerfstudio_protect.aegis.detector.synthetic_objects import extract_surface
from nerfstudio_protect.aegis.evaluation.comparison import ReferenceRenders
from nerfstudio_protect.aegis.evaluation.transfer_models import DEFAULT_DETECTORS
from nerfstudio_protect.aegis.rays import render_rays, sample_random_rays
from nerfstudio_protect.aegis.training import calibration, voxel_objective
from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.studio.aegis import pipeline
from nerfstudio_protect.studio.aegis.api import audit, protect
from nerfstudio_protect.studio.aegis.bake import bake
from nerfstudio_protect.utils.metrics import compute_psnr

TARGET, PSNR_BUDGET = DEFAULT_DETECTORS[0], 45
ROOM_SEEDS = {"desk": None, "room-1": 1}
"""The seed of each procedural room, and None for the captured one."""
OFF_PATH_DISTANCE = 0.15
HELD_OUT_SCANS = ("st-peter.sog", "guitar.compressed.ply")
ABLATION_TABLES = {
    "default": "",
    "colour-only": "S2",
    "density-only": "S2",
    "bound-neither": "S3",
    "bound-colour": "S3",
    "bound-both": "S3",
    "complement-bound": "S4",
    "random-bound": "S4",
    "hard-clip": "S6",
}
"""The paper's table for each preset."""
ABLATION_STEP_COUNT, ABLATION_VIEW_COUNT = 100, 2


def get_desk_boxes():
    return get_data_directory() / "scenes/desk/transforms.json"


def audit_detectors(directory, run, boxes, **options):
    """Audit `run` with both detectors, write the first view with the target's boxes, and return the result."""
    result = audit(run, DEFAULT_DETECTORS, boxes=boxes, edited_views=1, **options)
    for state in ("before", "after"):
        Image.fromarray(result.figures[0][f"{TARGET}, {state}"]).save(directory / f"{state}.png")
    return result.as_json()


def measure_protection(directory, scene):
    """Train on the detector's own detections, and evaluate on the ground-truth boxes."""
    if ROOM_SEEDS[scene] is None:
        base_run, boxes = get_base_run(scene), get_desk_boxes()
    else:
        scans = [extract_surface(read_splats(get_data_directory() / "splats" / name)) for name in HELD_OUT_SCANS]
        base_run, boxes = train_room_nerf(directory, ROOM_SEEDS[scene], scans)
    start_time = time.process_time()
    trainer = protect(base_run, directory, targets=(TARGET,), closeness=PSNR_BUDGET)
    result = {"cpu_seconds": time.process_time() - start_time, "off_path_psnr": compute_off_path_psnr(trainer.pipeline)}
    return result | audit_detectors(directory, trainer.base_dir, boxes)


@torch.no_grad()
def compute_off_path_psnr(protected_pipeline):
    """Return the PSNR of random held-out rays whose origins are moved by `OFF_PATH_DISTANCE` in random directions."""
    scene, rays = protected_pipeline.scene, sample_random_rays(protected_pipeline.eval_cameras, 50_000)
    rays.origins = rays.origins + OFF_PATH_DISTANCE * torch.nn.functional.normalize(torch.randn_like(rays.origins))
    clean, protected = (render_rays(renderer, rays, scene.device)[0] for renderer in (scene.render_clean, scene))
    return compute_psnr(clean[None], protected[None])


def measure_baked_run(directory, run):
    """Bake `run`, and evaluate the release that was written."""
    start_time = time.process_time()
    try:
        bake(run, directory / "release")
    except ProtectError as error:
        return {"error": str(error)}
    result = {"cpu_seconds": time.process_time() - start_time}
    return result | audit_detectors(directory, directory / "release", get_desk_boxes(), original=run)


ABLATION_PATCHES = [
    (
        pipeline,
        "ReferenceRenders",
        cache_first_result(functools.partial(ReferenceRenders, view_count=ABLATION_VIEW_COUNT)),
    ),
    (pipeline.AegisPipeline, "clean_grids", property(cache_first_result(pipeline.AegisPipeline.clean_grids.func))),
    (
        voxel_objective,
        "_iter_jittered_rays",
        cache_first_result(lambda cameras, iterate=voxel_objective._iter_jittered_rays: list(iterate(cameras))),
    ),
    (voxel_objective, "compute_visibility", cache_first_result(voxel_objective.compute_visibility)),
    (calibration, "CALIBRATION_RAY_COUNT", 10_000),
]
"""These cache everything that depends only on the base run, so that only the first ablation computes it."""


def measure_ablation(directory, name):
    """Train and evaluate the preset `name` on the desk, with its ground-truth boxes."""
    presets = () if name == "default" else (name,)
    settings = {"targets": (TARGET,), "closeness": PSNR_BUDGET, "boxes": get_desk_boxes(), "preset": presets}
    with contextlib.ExitStack() as stack:
        for patch in ABLATION_PATCHES:
            stack.enter_context(mock.patch.object(*patch))
        return protect(get_base_run("desk"), directory, ABLATION_STEP_COUNT, **settings).check.as_json()
