"""An attacker who trains a new NeRF on renders of a protected object, with clean renders as the control."""

import copy
import json

import numpy as np
import torch
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from PIL import Image

from nerfstudio_protect.aegis.evaluation.comparison import Comparison, ReferenceRenders
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.rays import generate_camera_rays, get_evenly_spaced_indices, render_rays, to_uint8
from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.studio.aegis.api import open_protected
from nerfstudio_protect.studio.aegis.upstream_run import open_upstream_run

VIEW_COUNT, STEP_COUNT, RAYS_PER_STEP = 40, 600, 1024


def measure_retraining(directory, scene, run, protocol):
    """Compare the transfer models on NeRFs that were retrained from protected and from clean renders."""
    pipeline, references = open_protected(run), []
    for name, renderer in {"clean": pipeline.scene.render_clean, "protected": pipeline.scene}.items():
        write_rendered_dataset(directory / name, renderer, pipeline.train_cameras, pipeline.device)
        config = copy.deepcopy(pipeline.config.model.base)
        config.output_dir, config.experiment_name, config.pipeline.datamanager.data = directory, f"{name}-run", None
        config.pipeline.datamanager.dataparser = NerfstudioDataParserConfig(
            data=directory / name,
            scene_scale=float(pipeline.model.scene_box.aabb.max()),
            orientation_method="none",
            center_method="none",
            auto_scale_poses=False,
            eval_mode="all",
        )
        model = open_upstream_run(train_nerfacto(config, STEP_COUNT, RAYS_PER_STEP)).model
        accelerate_hash_encodings(model)
        references.append(ReferenceRenders(model, pipeline.eval_cameras, model.device, protocol.views))
    comparison = Comparison(references[0].images, references[1].images, references[0].coverage_masks)
    Image.fromarray(np.hstack([comparison.clean[0], comparison.protected[0]])).save(directory / "views.png")
    return protocol.evaluate_transfer_models(comparison, scene)


@torch.no_grad()
def write_rendered_dataset(directory, renderer, cameras, device):
    """Write RGBA renders of a scene with a white background, from some of `cameras`, as a nerfstudio dataset."""
    directory.mkdir()
    frames = []
    for index in get_evenly_spaced_indices(len(cameras), VIEW_COUNT):
        camera = cameras[index : index + 1]
        colors, opacities = render_rays(renderer, generate_camera_rays(camera), device)
        alpha = opacities[..., None]
        rgba = torch.cat([(colors - 1 + alpha) / alpha.clamp(min=1e-3), alpha], dim=-1)
        Image.fromarray(to_uint8(rgba).cpu().numpy()).save(directory / f"{index}.png")
        values = camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height
        frame = {name: value.item() for name, value in zip(("fl_x", "fl_y", "cx", "cy", "w", "h"), values, strict=True)}
        pose = [*camera.camera_to_worlds[0].tolist(), [0, 0, 0, 1]]
        frames.append(frame | {"file_path": f"{index}.png", "transform_matrix": pose})
    (directory / "transforms.json").write_text(json.dumps({"frames": frames}))
