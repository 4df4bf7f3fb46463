"""Bakes an upstream nerfacto with a watermark, and verifies splats that are trained on renders of the NeRF.

    NS_PROTECT_DATA=DATA python -m benchmarks.studio.release_mark [CASE ...]

Each splat starts from random points, is trained on 120 views, and is then moved to a random frame and scale. A control
case does the same with renders of the unmarked run.
"""

import functools
import time

import numpy as np
import torch
from PIL import Image

from benchmarks.common import BenchmarkCases, format_table
from benchmarks.nerf.commands import get_base_run
from benchmarks.radiance.splat_training import DEVICE, IMAGE_SIZE, TrainingView, train_from_random_start
from nerfstudio_protect import bake, create_key, load_key, verify, write_splats
from nerfstudio_protect.aegis.distillation.splat_fitting import render_views
from nerfstudio_protect.splats.attacks import apply_random_transform
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.studio.aegis.teachers import UnprotectedTeacher

SCENE_NAMES = ("cup", "mic", "desk", "bedroom")
VIEW_COUNT = 120


def bake_scene(directory, scene):
    key, start_time = create_key(directory / "studio.key"), time.process_time()
    result = bake(get_base_run(scene), directory / "release", key=key, message="ACME")
    comparison = result.baked.comparison
    Image.fromarray(np.hstack([comparison.clean[0], comparison.protected[0]])).save(directory / "comparison.png")
    summary = f"{comparison.psnr:.1f} dB ({comparison.object_psnr:.1f} on covered pixels), z = {result.mark_z:.1f}"
    return {"summary": summary, "cpu_seconds": time.process_time() - start_time}


def verify_retrained_splat(directory, results, scene, is_marked):
    results[f"bake-{scene}"]
    bake_directory, rng, start_time = results.output / f"bake-{scene}", np.random.default_rng(0), time.process_time()
    nerf = UnprotectedTeacher(bake_directory / "release" if is_marked else get_base_run(scene), "nerfacto", 0)
    views = []
    for view in render_views(nerf, nerf.train_cameras, nerf.device, VIEW_COUNT, IMAGE_SIZE**2 // 2):
        camera_to_world = view.world_to_camera.inverse().double().numpy(force=True)
        camera = Camera(camera_to_world[:3, 3], camera_to_world[:3, :3].T, view.intrinsics)
        views.append(TrainingView(camera, torch.round(255 * view.rgba.to(DEVICE)) / 255))
    write_splats(apply_random_transform(train_from_random_start(views, rng), rng), directory / "retrained.ply")
    verdict = verify(directory / "retrained.ply", load_key(bake_directory / "studio.key"))
    matches = [
        f"{attribution.message}, log10 p = {attribution.match.log10_p:.0f}" for attribution in verdict.attributions
    ]
    return {"summary": "; ".join(matches) or verdict.status.value, "cpu_seconds": time.process_time() - start_time}


def create_cases(results):
    cases = {}
    for scene in SCENE_NAMES:
        verify_retrained = functools.partial(verify_retrained_splat, results=results, scene=scene)
        cases[f"bake-{scene}"] = functools.partial(bake_scene, scene=scene)
        cases[f"retrained-{scene}"] = functools.partial(verify_retrained, is_marked=True)
        cases[f"control-{scene}"] = functools.partial(verify_retrained, is_marked=False)
    return cases


def main():
    results = BenchmarkCases(create_cases).run_from_command_line(__doc__, "benchmark-results/release-mark")
    rows = [(name, result["summary"], f"{result['cpu_seconds']:.0f}") for name, result in results.items()]
    print(format_table(("Case", "Result", "CPU s"), rows))


if __name__ == "__main__":
    main()
