"""The measurements of benchmarks.nerf. Each writes to its own directory, and returns a result for JSON."""

import time
from dataclasses import dataclass, replace
from statistics import median
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.common import find_protected_run, get_data_directory
from benchmarks.nerf.commands import get_base_run, protect_nerf, protect_splat
from nerfstudio_protect.aegis.evaluation.comparison import ReferenceRenders
from nerfstudio_protect.aegis.evaluation.result import evaluate_models
from nerfstudio_protect.aegis.evaluation.splat_views import compare_splats
from nerfstudio_protect.aegis.evaluation.transfer_models import select_default_transfer_models
from nerfstudio_protect.aegis.rays import generate_camera_rays, render_rays
from nerfstudio_protect.aegis.recipe import DEFAULT_TARGETS
from nerfstudio_protect.aegis.zoo import load_targets
from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.studio.aegis.api import audit, open_protected, protect
from nerfstudio_protect.studio.aegis.bake import bake
from nerfstudio_protect.studio.aegis.trainer import AegisTrainer
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.keys import create_key

LABELS = {
    "mic": "microphone",
    "desk": None,
    "cup": None,
    "bedroom": None,
    "guitar": "electric guitar, acoustic guitar, guitar",
    "playbot": None,
    "st-peter": None,
}
SPLAT_PATHS = {"guitar": "guitar.compressed.ply", "playbot": "playbot-small", "st-peter": "st-peter.sog"}
CHROMA_PSNR = 44
CURVE_PSNRS = (44, 38, 33, 28)
EQUAL_TIME_TARGET, EQUAL_TIME_SECONDS = "resnet18", 30
EQUAL_TIME_SETTINGS = {"default": (38, 43, 48), "paper": (0.0003, 0.003), "adv-ft": (0.0003, 0.003)}
"""The closeness budget for the default recipe, and the weight of the protection loss for the others."""


@dataclass(frozen=True)
class Protocol:
    """How scenes are protected and audited. The defaults are those of the commands."""

    steps: int = 0
    targets: tuple = DEFAULT_TARGETS
    transfer_models: tuple | None = None
    views: int = 25
    edited_views: int = 8

    def get_transfer_models(self):
        return select_default_transfer_models(self.targets) if self.transfer_models is None else self.transfer_models

    def evaluate_transfer_models(self, comparison, scene):
        """Return the quality of `comparison`, and the accuracy of the transfer models on its unedited views."""
        transfer_models = load_targets(self.get_transfer_models(), LABELS[scene])
        return evaluate_models(comparison, transfer_models, LABELS[scene], torch.device(get_default_device())).as_json()


def get_splat_path(scene):
    return get_data_directory() / "splats" / SPLAT_PATHS[scene]


def protect_scene(directory, scene, protocol, **options):
    """Protect the NeRF or the splat `scene`, and return the timing."""
    options = {"targets": protocol.targets, "label": LABELS[scene], "tint": CHROMA_PSNR} | options
    if scene in SPLAT_PATHS:
        return protect_splat(directory, get_splat_path(scene), steps=protocol.steps, **options)
    return protect_nerf(directory, get_base_run(scene), protocol.steps, **options)


def audit_scene(directory, scene, path, protocol, **options):
    """Audit the run or splat file at `path`, write some views to `directory`/views.png, and return the result."""
    if scene in SPLAT_PATHS:
        options = {"original": get_splat_path(scene), "targets": protocol.targets} | options
    result = audit(
        path,
        protocol.get_transfer_models(),
        LABELS[scene],
        protocol.views,
        edited_views=protocol.edited_views,
        **options,
    )
    rows = [np.hstack([images["Before"], images["After"], images["Difference"]]) for images in result.figures.values()]
    Image.fromarray(np.vstack(rows)).save(directory / "views.png")
    return result.as_json()


def find_protected_scene(directory, scene):
    """Return the path of the output that `protect_scene` wrote to `directory`."""
    return directory / "protected.ply" if scene in SPLAT_PATHS else find_protected_run(directory)


def audit_baked_run(directory, scene, run, protocol):
    """Bake `run`, and return the audit of the release, or the reason why baking failed."""
    try:
        bake(run, directory / "release")
    except ProtectError as error:
        return {"error": str(error)}
    return audit_scene(directory, scene, directory / "release", protocol, original=run)


def audit_converted_splat(directory, scene, path, protocol):
    """Embed a watermark in the protected splat at `path`, convert it to SOG, and return the audit of that file."""
    embed(path, directory / "marked.ply", create_key(directory / "benchmark.key"), "benchmark")
    write_splats(read_splats(directory / "marked.ply"), directory / "marked.sog")
    return audit_scene(directory, scene, directory / "marked.sog", protocol, edits=())


def measure_budget_curve(directory, scene, path, protocol):
    """Scale one trained perturbation to each of `CURVE_PSNRS`, evaluate it, and write one view of each."""
    if scene in SPLAT_PATHS:
        original, protected = read_splats(get_splat_path(scene)), read_splats(path)

        def compare_scaled_perturbation(factor):
            sh_dc = original.sh_dc + factor * (protected.sh_dc - original.sh_dc)
            logits = original.opacity_logits.clip(-12, 12)
            scaled_splats = replace(
                original, sh_dc=sh_dc, opacity_logits=logits + factor * (protected.opacity_logits - logits)
            )
            return compare_splats(original, scaled_splats, protocol.edited_views)
    else:
        pipeline = open_protected(path)
        nerf, gain = pipeline.scene, float(pipeline.scene.protection.gain)
        reference = ReferenceRenders(nerf.render_clean, pipeline.eval_cameras, nerf.device, protocol.edited_views)

        def compare_scaled_perturbation(factor):
            nerf.protection.gain.fill_(factor * gain)
            return reference.compare_renders(nerf)

    trained_comparison = compare_scaled_perturbation(1.0)
    comparisons = [compare_scaled_perturbation(10 ** ((trained_comparison.psnr - psnr) / 20)) for psnr in CURVE_PSNRS]
    images = [trained_comparison.clean[0], *(comparison.protected[0] for comparison in comparisons)]
    Image.fromarray(np.hstack(images)).save(directory / "views.png")
    return {"curve": [protocol.evaluate_transfer_models(comparison, scene) for comparison in comparisons]}


def compare_at_equal_time(directory):
    """Train the default recipe, the paper's and Adv-FT on mic for the same CPU time, at several strengths."""
    points, preset_path = [], directory / "weight.toml"
    for method, settings in EQUAL_TIME_SETTINGS.items():
        for setting in settings:
            preset_path.write_text(f"protection_weight = {setting:f}")
            if method == "default":
                options = {"closeness": setting, "object_closeness": 15}
            else:
                options = {"preset": (method, preset_path)}
            with mock.patch.object(AegisTrainer, "clock", time.process_time):
                trainer = protect(
                    get_base_run("mic"),
                    directory,
                    targets=EQUAL_TIME_TARGET,
                    minutes=EQUAL_TIME_SECONDS / 60,
                    **options,
                )
            points.append({"method": method, "setting": setting, "steps": trainer.step + 1} | trainer.check.as_json())
    return {"points": points}


@torch.no_grad()
def measure_render_time(run):
    """Return the median seconds to render one view, or on a CPU a band of it. "clean" has the faster hash encoding."""
    pipeline = open_protected(run)
    scene, is_cuda = pipeline.scene, pipeline.device.type == "cuda"
    rays = generate_camera_rays(pipeline.eval_cameras[:1].to(scene.device))
    rays = rays if is_cuda else rays[rays.shape[0] // 2 - 9 : rays.shape[0] // 2 + 9]
    upstream_model = scene.base_model_factory().to(scene.device).eval()
    upstream_model.load_state_dict(scene.base.state_dict())
    renderers = {"upstream": upstream_model, "clean": scene.render_clean, "protected": scene}
    clock = time.monotonic if is_cuda else time.process_time
    seconds = {name: [] for name in renderers}
    for _ in range(7):
        for name, renderer in renderers.items():
            start_time = clock()
            render_rays(renderer, rays, scene.device)[0].cpu()
            seconds[name].append(clock() - start_time)
    return {name: median(values) for name, values in seconds.items()}
