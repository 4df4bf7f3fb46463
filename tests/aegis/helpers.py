"""Small models, runs and targets that need no download. Stored runs name `toy_target` and `Blobs`."""

import copy
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.data.scene_box import SceneBox
from PIL import Image

from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.aegis.targets import Classifier, Preprocessing
from nerfstudio_protect.aegis.voxels.targets import Detector
from nerfstudio_protect.studio.checkpoints import save_weights
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips

BLOBS = "tests.aegis.helpers:Blobs"
TOY = "tests.aegis.helpers:toy_target"
PROPOSAL_NETWORK = {"hidden_dim": 8, "log2_hashmap_size": 10, "num_levels": 2, "max_res": 32, "use_linear": False}
TINY_NERFACTO = {
    "implementation": "torch",
    "num_levels": 4,
    "base_res": 8,
    "max_res": 64,
    "log2_hashmap_size": 13,
    "hidden_dim": 32,
    "hidden_dim_color": 32,
    "num_proposal_iterations": 1,
    "num_proposal_samples_per_ray": (24,),
    "num_nerf_samples_per_ray": 12,
    "proposal_net_args_list": [PROPOSAL_NETWORK],
    "proposal_initial_sampler": "uniform",
    "far_plane": 2.0,
    "average_init_density": 1.0,
}


class BrightnessNetwork(torch.nn.Module):
    """Predicts "ball" unless the image center is brighter than that of the test scene."""

    def forward(self, batch):
        brightness = batch[:, :, 6:10, 6:10].mean(dim=(1, 2, 3))
        return torch.stack([100 * (0.53 - brightness), torch.zeros_like(brightness)], dim=1)


def toy_target():
    return Classifier(
        "toy", BrightnessNetwork(), Preprocessing((16, 16), mean=(0, 0, 0), std=(1, 1, 1)), ["ball", "lamp"]
    )


class Blobs(Detector):
    """Proposes a 3x3x3 box at every second voxel, scored by its mean alpha and brightness."""

    name, resolution = "blobs", 24

    def read(self, grid):
        scores = torch.nn.functional.avg_pool3d(grid[3:] * (0.5 + grid[:3].mean(dim=0)), 3, 2)[0]
        corners = 2.0 * torch.cartesian_prod(*map(torch.arange, scores.shape)).to(grid.device)
        return torch.column_stack([corners, corners + 3, 20 * (scores.flatten() - scores.max().detach())])


def create_pose(azimuth):
    """Return the camera-to-world matrix of a camera that looks at the origin from a distance of 1."""
    back = np.array([math.cos(azimuth) * 0.95, math.sin(azimuth) * 0.95, math.sqrt(1 - 0.95**2)])
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    return np.vstack([np.column_stack([right, np.cross(back, right), back, back]), [0, 0, 0, 1]])


def create_camera(width=12, height=8):
    matrix = torch.tensor(create_pose(0.3)[None, :3], dtype=torch.float32)
    return Cameras(matrix, float(width), float(width), width / 2, height / 2, width, height)


def write_ball_dataset(directory, view_count=10, width=40, height=32):
    """Write a nerfstudio dataset of a ball at the origin, whose mean over R, G and B is 0.5."""
    (directory / "images").mkdir(parents=True)
    rows, columns = np.mgrid[:height, :width] + 0.5
    image = np.zeros((height, width, 4), np.uint8)
    image[np.hypot(rows - height / 2, columns - width / 2) < 11] = (170, 128, 86, 255)
    frames = []
    for index in range(view_count):
        Image.fromarray(image).save(directory / f"images/{index}.png")
        frames.append(
            {
                "file_path": f"images/{index}.png",
                "transform_matrix": create_pose(index * math.tau / view_count).tolist(),
            }
        )
    intrinsics = {"fl_x": 40, "fl_y": 40, "cx": width / 2, "cy": height / 2, "w": width, "h": height}
    (directory / "transforms.json").write_text(json.dumps({**intrinsics, "frames": frames}))


def create_upstream_config(method, data, output_dir, **model_options):
    config = copy.deepcopy(all_methods[method])
    config.output_dir, config.experiment_name, config.timestamp = Path(output_dir), "ball", "base"
    config.pipeline.model = replace(config.pipeline.model, **model_options)
    config.pipeline.datamanager.dataparser = NerfstudioDataParserConfig(
        data=data, center_method="none", orientation_method="none", train_split_fraction=0.8
    )
    return config


def build_model(config, view_count=8):
    with defer_lpips():
        return config.setup(
            scene_box=SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3])), num_train_data=view_count, metadata={}
        )


def create_scene(config, **recipe_options):
    torch.manual_seed(0)
    return ProtectedScene(lambda: build_model(config), Recipe(**recipe_options))


def randomize_weights(module, sigma=0.3):
    """Add Gaussian noise to every parameter, so that an untrained module has a visible effect."""
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * sigma
    return module


def save_run(config, model, step=0):
    config.save_config()
    save_weights(config.get_checkpoint_dir(), model, step)
    return config.get_base_dir() / "config.yml"
