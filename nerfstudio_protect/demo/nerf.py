"""The NeRF part of the demo: a small upstream nerfacto that is trained and protected on a CPU."""

import contextlib
import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.data.datasets.base_dataset import InputDataset
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.model_components.ray_generators import RayGenerator

from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.zoo import load_targets
from nerfstudio_protect.studio.aegis.api import protect
from nerfstudio_protect.studio.checkpoints import save_weights
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from nerfstudio_protect.utils.lr_schedule import compute_learning_rate
from nerfstudio_protect.utils.progress import track_progress

TARGET_MODEL = "resnet18"
LABEL = "agaric, mushroom"
"""The ImageNet classes that are correct for the sample scene."""
BASE_STEP_COUNT, BASE_RAYS_PER_STEP, PROTECTION_STEP_COUNT = 900, 1024, 1000


@dataclass(frozen=True)
class NerfDemoResult:
    """The held-out views, lowest camera first, and the target model's prediction for each."""

    clean_images: list[UInt8[np.ndarray, "height width 3"]]
    protected_images: list[UInt8[np.ndarray, "height width 3"]]
    clean_predictions: list[str]
    protected_predictions: list[str]
    summary: list[str]
    """Quality, accuracy and verdict, as training prints them."""
    config_path: Path
    """The config.yml of the protected run."""


def protect_sample(data: Path, output: Path) -> NerfDemoResult:
    """Train and protect a NeRF of the RGBA dataset in `data`. The runs and their log are written under `output`."""
    load_targets([TARGET_MODEL])  # A failed download is reported before the base is trained.
    output.mkdir(parents=True, exist_ok=True)
    with (output / "nerf.log").open("w", encoding="utf8") as log, contextlib.redirect_stdout(log):
        base_run = train_nerfacto(_create_small_config(data, output), BASE_STEP_COUNT, BASE_RAYS_PER_STEP)
        trainer = protect(base_run, output, PROTECTION_STEP_COUNT, targets=(TARGET_MODEL,), label=LABEL)
    comparison, score = trainer.check.comparison, trainer.check.scores[0]
    clean_views, protected_views = (
        [view.numpy(force=True) for view in views[::-1]] for views in (comparison.clean, comparison.protected)
    )
    clean_predictions, protected_predictions = (
        list(map(str, answers[::-1])) for answers in (score.answers_before, score.answers_after)
    )
    return NerfDemoResult(
        clean_views,
        protected_views,
        clean_predictions,
        protected_predictions,
        trainer.check.format_summary(),
        trainer.base_dir / "config.yml",
    )


def _create_small_config(data: Path, output: Path) -> TrainerConfig:
    config: Any = copy.deepcopy(all_methods["nerfacto"])
    config.output_dir, config.experiment_name, config.timestamp = output, "sample", "base"
    config.pipeline.datamanager.dataparser = NerfstudioDataParserConfig(
        data=data.resolve(), center_method="focus", scene_scale=0.45, train_split_fraction=0.85
    )
    proposal_network_args = {
        "hidden_dim": 16,
        "log2_hashmap_size": 14,
        "num_levels": 3,
        "max_res": 64,
        "use_linear": False,
    }
    config.pipeline.model = replace(
        config.pipeline.model,
        implementation="torch",
        disable_scene_contraction=True,
        near_plane=0.0,  # nerfstudio evaluates with a near plane of 0, so the sampler is trained with the same.
        far_plane=1.45,
        num_levels=6,
        max_res=160,
        log2_hashmap_size=16,
        hidden_dim=32,
        hidden_dim_color=32,
        use_appearance_embedding=False,
        average_init_density=1.0,
        num_proposal_iterations=1,
        num_proposal_samples_per_ray=(96,),
        num_nerf_samples_per_ray=16,
        proposal_initial_sampler="uniform",
        proposal_net_args_list=[proposal_network_args],
    )
    return config


def train_nerfacto(config: Any, step_count: int, rays_per_step: int, learning_rate: float = 0.015) -> Path:
    """Train nerfacto on a small dataset, without the workers and downloads of ns-train. Return its config.yml.

    RGBA images are trained on random backgrounds, because training on white can collapse, and are rendered on white.
    """
    torch.manual_seed(config.machine.seed)
    dataset = InputDataset(config.pipeline.datamanager.dataparser.setup().get_dataparser_outputs("train"))
    images = torch.stack([dataset.get_image_float32(index) for index in range(len(dataset))])
    model_config = config.pipeline.model
    model_config.camera_optimizer.mode = "off"
    if has_alpha := images.shape[-1] == 4:
        model_config.background_color = "random"
    with defer_lpips():
        model = model_config.setup(scene_box=dataset.scene_box, num_train_data=len(dataset))
    accelerate_hash_encodings(model)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-15, fused=True)
    generate_rays = RayGenerator(dataset.cameras)
    for step in track_progress(range(step_count), "Training a small NeRF"):
        optimizer.param_groups[0]["lr"] = compute_learning_rate(learning_rate, step / step_count)
        model.proposal_sampler.set_anneal(min(1.0, 2 * step / step_count))  # Annealing prevents holes in thin surfaces.
        pixels = torch.stack([torch.randint(size, (rays_per_step,)) for size in images.shape[:3]], dim=1)
        outputs, batch = model(generate_rays(pixels)), {"image": images[pixels.unbind(dim=1)]}
        optimizer.zero_grad()
        losses = model.get_loss_dict(outputs, batch, model.get_metrics_dict(outputs, batch))
        torch.autograd.backward(list(losses.values()))
        optimizer.step()
    if has_alpha:
        model_config.background_color = "white"
    config.save_config()
    save_weights(config.get_checkpoint_dir(), model, step_count)
    return config.get_base_dir() / "config.yml"
