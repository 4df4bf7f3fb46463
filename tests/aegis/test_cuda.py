"""Each CUDA path of NeRF protection against its CPU result."""

import copy
from dataclasses import replace

import pytest
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.field_components.encodings import HashEncoding

from nerfstudio_protect.aegis.augmentations import apply_random_augmentation
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.rays import generate_camera_rays, render_rays
from nerfstudio_protect.aegis.training.view_cache import cache_view, render_cached_views
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid
from nerfstudio_protect.studio.aegis.api import open_protected, protect
from nerfstudio_protect.studio.runs import read_config
from nerfstudio_protect.utils.metrics import compute_psnr
from tests.aegis.helpers import BLOBS, TOY, create_camera, create_scene, randomize_weights

pytestmark = pytest.mark.cuda


def test_hash_encoding_and_its_gradient_match_the_cpu():
    torch.manual_seed(0)
    encoding, points, results = HashEncoding(hash_init_scale=1, implementation="torch"), torch.rand(300_000, 3), []
    for device in ("cpu", "cuda"):
        device_encoding = copy.deepcopy(encoding).to(device)
        accelerate_hash_encodings(device_encoding)
        features = device_encoding(points.to(device))
        (gradient,) = torch.autograd.grad(features.square().sum(), device_encoding.hash_table)
        results.append((features.detach().cpu(), gradient.cpu()))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(16))
def test_augmentations_match_the_cpu(seed):
    images, results = torch.rand(3, 40, 56, 3, generator=torch.Generator().manual_seed(0)), []
    for device in ("cpu", "cuda"):
        torch.manual_seed(seed)
        results.append(apply_random_augmentation(images.to(device)).cpu())
    assert compute_psnr(*results) > 45


@torch.no_grad()
def test_full_size_nerfacto_renders_caches_and_samples_as_on_the_cpu():
    config = replace(all_methods["nerfacto"].pipeline.model, implementation="torch", average_init_density=1.0)
    rays, results = generate_camera_rays(create_camera(24, 16)), []
    for device in map(torch.device, ("cpu", "cuda")):
        scene = create_scene(config).eval()
        randomize_weights(scene.protection, 0.15).set_domain(torch.zeros(3), cell_size=50.0)
        scene.to(device)
        cached_image = render_cached_views([cache_view(scene, rays, 0)], scene.protection)[0]
        grid = scene.create_field_sampler().sample_grid(VoxelGrid.from_box(scene.base.scene_box.aabb.to(device), 8))
        results.append((render_rays(scene, rays, device)[0].cpu(), cached_image.cpu(), grid[..., :3]))
    for cpu_result, cuda_result in zip(*results, strict=True):
        assert compute_psnr(cpu_result, cuda_result) > 50


@torch.no_grad()
def test_cached_render_of_instant_ngp_matches_its_full_render():
    """instant-ngp's sampler has no CPU implementation, so the reference is the full render on CUDA."""
    config = replace(all_methods["instant-ngp"].pipeline.model, grid_resolution=32, grid_levels=1, far_plane=2.0)
    scene, device = create_scene(config).eval(), torch.device("cuda")
    randomize_weights(scene.protection, 0.15).set_domain(torch.zeros(3), cell_size=50.0)
    scene.base.occupancy_grid.binaries.fill_(True)
    scene.to(device)
    rays = generate_camera_rays(create_camera(24, 16))
    clean, protected = (render_rays(renderer, rays, device)[0].cpu() for renderer in (scene.render_clean, scene))
    cached_image = render_cached_views([cache_view(scene, rays, 0)], scene.protection)[0].cpu()
    assert compute_psnr(cached_image, protected) > compute_psnr(clean, protected) + 8


@pytest.mark.parametrize("presets", [(), ("paper",), ("adv-ft",)])
def test_run_trained_on_cuda_renders_the_same_on_the_cpu(base_run, tmp_path, presets):
    box = (-0.5, -0.5, -0.5, 0.5, 0.5, 0.5)
    trainer = protect(base_run, tmp_path, 6, targets=(TOY, BLOBS), closeness=32, preset=presets, box=box)
    assert trainer.pipeline.device.type == "cuda"
    assert read_config(trainer.base_dir).machine.device_type == "cuda"
    pipeline = open_protected(trainer.base_dir).cpu()
    with torch.no_grad():
        image = render_rays(pipeline.scene, generate_camera_rays(pipeline.eval_cameras[:1]), pipeline.device)[0]
    assert compute_psnr(image, trainer.check.comparison.protected[0]) > 45
