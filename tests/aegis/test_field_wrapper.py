"""The field wrapper, the view cache and the field sampler, on each kind of nerfstudio model."""

import sys
from dataclasses import replace

import pytest
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.fields import sdf_field
from nerfstudio.fields.base_field import Field
from nerfstudio.model_components.ray_samplers import UniformSampler
from nerfstudio.models.base_model import Model, ModelConfig

from nerfstudio_protect.aegis.fields.field_sampler import to_detector_input
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import generate_camera_rays, render_rays
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.aegis.training.view_cache import cache_view, render_cached_views
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid
from nerfstudio_protect.errors import RunError
from nerfstudio_protect.utils import metrics
from tests.aegis.helpers import (
    PROPOSAL_NETWORK,
    TINY_NERFACTO,
    build_model,
    create_camera,
    create_scene,
    randomize_weights,
)

CPU = torch.device("cpu")
COARSE_TO_FINE_OPTIONS = {"num_coarse_samples": 8, "num_importance_samples": 8}
SMALL_SDF_CONFIG = sdf_field.SDFFieldConfig(
    num_layers=2, hidden_dim=32, geo_feat_dim=8, num_layers_color=2, hidden_dim_color=16, bias=0.3, inside_outside=False
)
SDF_OPTIONS = {"sdf_field": SMALL_SDF_CONFIG, "num_samples_outside": 4}
UPSTREAM_MODEL_OPTIONS = {
    "nerfacto": {**TINY_NERFACTO, "predict_normals": True},
    "depth-nerfacto": TINY_NERFACTO,
    "vanilla-nerf": COARSE_TO_FINE_OPTIONS,
    "mipnerf": COARSE_TO_FINE_OPTIONS,
    "tensorf": {"init_resolution": 16, "num_samples": 12, "num_uniform_samples": 12},
    "neus": {**SDF_OPTIONS, "num_samples": 12, "num_samples_importance": 12},
    "neus-facto": {
        **SDF_OPTIONS,
        "num_proposal_samples_per_ray": (16, 12),
        "num_neus_samples_per_ray": 12,
        "proposal_net_args_list": [PROPOSAL_NETWORK],
    },
}


class TinycudannEncodingStub(torch.nn.Module):
    """An SDF field builds a tinycudann encoding even if it is disabled, and then reads only its output width."""

    n_output_dims = 2

    def __init__(self, **_):
        super().__init__()


class BallField(Field):
    def forward(self, ray_samples):
        points = ray_samples.frustums.get_positions()
        density = 40.0 * (points.norm(dim=-1, keepdim=True) < 0.3)
        return {FieldHeadNames.RGB: 0.5 + 0.3 * points.tanh(), FieldHeadNames.DENSITY: density}


class PackedModel(Model):
    """A third-party model with its own compositing. Like instant-ngp, it evaluates packed samples."""

    def populate_modules(self):
        self.ball, self.sampler = BallField(), UniformSampler(num_samples=32)
        super().populate_modules()

    def get_outputs(self, rays):
        samples = self.sampler(rays)
        mask = samples.frustums.get_positions().norm(dim=-1) < 0.35
        outputs = self.ball(samples[mask])
        density, color = torch.zeros(*mask.shape, 1), torch.zeros(*mask.shape, 3)
        density[mask], color[mask] = outputs[FieldHeadNames.DENSITY], outputs[FieldHeadNames.RGB]
        weights = samples.get_weights(density)
        return {"rgb": (weights * color).sum(dim=1), "accumulation": weights.sum(dim=1)}


PACKED_CONFIG = ModelConfig(_target=PackedModel, collider_params={"near_plane": 0.5, "far_plane": 1.5})


@pytest.fixture(params=[*UPSTREAM_MODEL_OPTIONS, "packed plugin"])
def config(request, monkeypatch):
    if "tinycudann" not in sys.modules:
        monkeypatch.setattr(sdf_field, "tcnn", type("tcnn", (), {"Encoding": TinycudannEncodingStub}))
    if request.param not in UPSTREAM_MODEL_OPTIONS:
        return PACKED_CONFIG
    return replace(all_methods[request.param].pipeline.model, **UPSTREAM_MODEL_OPTIONS[request.param])


def test_clean_render_is_bit_identical_and_only_the_perturbation_gets_gradients(config):
    scene, upstream_model, rays = (
        create_scene(config),
        build_model(config).eval(),
        generate_camera_rays(create_camera()).flatten(),
    )
    upstream_model.load_state_dict(scene.base.state_dict())
    randomize_weights(scene.protection)
    with torch.no_grad():
        clean = scene.render_clean(rays)
        for name, expected in upstream_model(rays[:]).items():
            assert torch.equal(clean[name], expected), name
    image = scene.train()(rays)["rgb"]
    assert metrics.compute_psnr(image, clean["rgb"]) < 50
    image.square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in scene.protection.parameters())
    assert all(weight.grad is None for weight in scene.base.parameters())
    assert not any(module.training for module in scene.base.modules())


@torch.no_grad()
def test_cached_render_matches_the_full_render(config):
    scene, rays = create_scene(config), generate_camera_rays(create_camera(15, 9))
    randomize_weights(scene.protection, 0.15).set_domain(torch.zeros(3), cell_size=50.0)
    view = cache_view(scene, rays, 0)
    clean, protected = (render_rays(renderer, rays, CPU)[0] for renderer in (scene.render_clean, scene))
    cached_image = render_cached_views([view], scene.protection)[0]
    assert metrics.compute_psnr(view.clean.float(), clean) > 60
    assert metrics.compute_psnr(cached_image, protected) > metrics.compute_psnr(clean, protected) + 8


def test_mean_density_is_positive_and_bounded(config):
    scene = create_scene(config, losses="weighted", density_scale="mean")
    assert 0 < scene.compute_mean_density(resolution=8) < 1000


def test_volume_perturbation_changes_the_sampled_grid(config):
    scene = ProtectedScene(
        lambda: build_model(config), Recipe(), has_image_targets=False, has_voxel_targets=True
    ).eval()
    randomize_weights(scene.volume, 0.02).shade.fill_(1)
    voxel_grid = VoxelGrid.from_box(scene.volume.box, 8)
    clean, protected = (
        to_detector_input(sampler.sample_grid(voxel_grid))
        for sampler in (scene.create_clean_field_sampler(), scene.create_field_sampler())
    )
    assert 0 <= clean.min() < clean.max() <= 1
    assert (protected - clean).abs().mean() > 0.02
    assert (protected - scene.volume.apply_to_grid(clean, voxel_grid)).abs().mean() < 0.01


def test_model_without_a_field_is_rejected():
    class FieldlessModel(Model):
        def get_outputs(self, rays):
            return {"rgb": rays.directions.abs(), "accumulation": torch.ones_like(rays.pixel_area)}

    with pytest.raises(RunError, match="nerfstudio Field"):
        cache_view(create_scene(ModelConfig(_target=FieldlessModel)), generate_camera_rays(create_camera()), 0)
