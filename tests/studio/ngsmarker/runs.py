"""Small splatfacto-ngsmarker runs, started through the same calls as ns-train makes."""

import json

import numpy as np
import torch
from nerfstudio.scripts.exporter import ExportGaussianSplat

from nerfstudio_protect.demo.sample_scene import generate_sample_splats, write_dataset
from nerfstudio_protect.splats.formats import read_splats
from nerfstudio_protect.studio.ngsmarker.config import create_default_config
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.ledger import Ledger
from nerfstudio_protect.watermark.verification import verify

STEP_COUNT = 100


def write_small_dataset(directory):
    write_dataset(directory, 12, 32, generate_sample_splats(3000))
    return directory


def update_transforms(dataset, **fields):
    path = dataset / "transforms.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def add_seed_points(dataset, offset=0.0):
    """Add 1,500 random seed points around `offset` to `dataset`, and return their 8-bit colors."""
    rng = np.random.default_rng(0)
    rows = np.hstack([offset + rng.uniform(-0.7, 0.7, (1500, 3)), rng.integers(0, 256, (1500, 3))])
    names = [*(f"float {axis}" for axis in "xyz"), *(f"uchar {channel}" for channel in ("red", "green", "blue"))]
    header = ["ply", "format ascii 1.0", "element vertex 1500", *(f"property {name}" for name in names), "end_header"]
    np.savetxt(dataset / "points.ply", rows, "%g", header="\n".join(header), comments="")
    update_transforms(dataset, ply_file_path="points.ply")
    return rows[:, 3:]


def create_config(dataset, output_directory, step_count=STEP_COUNT, **model_fields):
    config = create_default_config()
    config.output_dir, config.max_num_iterations = output_directory, step_count
    config.pipeline.datamanager.data, config.machine.device_type = dataset, "cpu"
    config.vis, config.steps_per_eval_image, config.steps_per_eval_all_images = "none", 0, 0
    config.logging.local_writer.enable = False
    schedule = {"warmup_length": 20, "refine_every": 30, "sh_degree_interval": 20, "num_downscales": 0}
    density = {"num_random": 1500, "random_scale": 0.7, "cull_alpha_thresh": 0.05, "densify_grad_thresh": 0.005}
    vars(config.pipeline.model).update(schedule | density | model_fields)
    return config


def create_trainer(config):
    config.set_timestamp()
    config.save_config()
    torch.manual_seed(0)
    trainer = config.setup()
    trainer.setup()
    return trainer


def run_training(config):
    trainer = create_trainer(config)
    trainer.train()
    return trainer


def export_splat(run_directory):
    """Run `ns-export gaussian-splat`, and return the path of its output."""
    ExportGaussianSplat(load_config=run_directory / "config.yml", output_dir=run_directory / "exported").main()
    return run_directory / "exported/splat.ply"


def find_buyers(path, key):
    """Return the buyers whose native watermark `path` contains. Without a match, `verify` would also render it."""
    if not find_marks(read_splats(path), {key: Ledger(key).get_payloads()}):
        return []
    return [attribution.message for attribution in verify(path, key).attributions]
