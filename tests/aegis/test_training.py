"""The budget, the training views, and the device behavior of a training step."""

import contextlib
import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nerfstudio.configs.method_configs import all_methods
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nerfstudio_protect.aegis.budget import Budget, create_budget
from nerfstudio_protect.aegis.evaluation.comparison import Comparison
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.rays import downscale_camera, generate_camera_rays
from nerfstudio_protect.aegis.training.budget_controller import BudgetController
from nerfstudio_protect.aegis.training.calibration import compute_headroom
from nerfstudio_protect.aegis.training.image_objective import BudgetImageObjective, fit_targets
from nerfstudio_protect.aegis.training.module import TrainingModule
from nerfstudio_protect.aegis.training.nerf_scene import NerfScene
from nerfstudio_protect.aegis.training.nerf_training import apply_pose_optimization
from nerfstudio_protect.aegis.training.view_cache import render_cached_views
from nerfstudio_protect.aegis.training.view_sampler import MIN_VIEW_WEIGHT, ViewSampler
from nerfstudio_protect.utils import metrics
from tests.aegis.helpers import TINY_NERFACTO, build_model, create_camera, toy_target


def test_psnr_covers_the_frame_and_the_other_bounds_cover_the_object():
    clean, coverage_mask = torch.full((10, 10, 3), 100, dtype=torch.uint8), torch.zeros(10, 10, dtype=torch.bool)
    coverage_mask[0] = True
    gray, red = clean.clone(), clean.clone()
    gray[0] += 9
    red[0, :, 0] += 9
    luma_comparison, chroma_comparison = (Comparison([clean], [image], [coverage_mask]) for image in (gray, red))
    assert luma_comparison.psnr == pytest.approx(metrics.compute_psnr(clean, gray))
    assert luma_comparison.chroma_psnr > 100
    assert chroma_comparison.chroma_psnr == pytest.approx(metrics.mse_to_psnr((6**2 + 3**2 + 3**2) / 3 / 255**2))
    assert compute_headroom(chroma_comparison, Budget(20, 45)) == pytest.approx(chroma_comparison.chroma_psnr - 45)
    assert compute_headroom(luma_comparison, Budget(38, 45, 32)) == pytest.approx(luma_comparison.psnr - 10 - 32)


@pytest.mark.parametrize(("closeness", "expected"), [(43, 32), (38, 32), (30, 24)])
def test_default_object_psnr_is_32_unless_closeness_is_reduced(closeness, expected):
    assert create_budget(closeness, 45).object_psnr == expected


@given(st.integers(16, 9000), st.integers(16, 9000))
def test_downscale_camera_meets_both_limits_and_returns_a_copy(width, height):
    original = create_camera(width, height)
    downscaled_camera = downscale_camera(original[0], 2000, 40)
    assert int(downscaled_camera.width * downscaled_camera.height) <= 2000
    assert 1 <= min(int(downscaled_camera.width), int(downscaled_camera.height)) <= 40
    assert generate_camera_rays(downscaled_camera).shape == (
        int(downscaled_camera.height),
        int(downscaled_camera.width),
    )
    assert (int(original.width), float(original.fx)) == (width, width)


def test_view_sampler_batches_one_size_and_prefers_correctly_classified_views():
    torch.manual_seed(0)
    sampler = ViewSampler([torch.zeros(4, 6, 3), torch.zeros(4, 6, 3), torch.zeros(6, 4, 3)], batch_size=8)
    sampler.record_margins(torch.tensor([0, 1]), torch.tensor([20.0, -20.0]))
    batches = [sampler.sample_batch()[0] for _ in range(500)]
    assert all(set(batch) == {2} or 2 not in batch for batch in batches)
    counts = torch.tensor(batches).flatten().bincount()
    assert counts[1] / counts[0] == pytest.approx(MIN_VIEW_WEIGHT / (1 + MIN_VIEW_WEIGHT), rel=0.2)


@torch.no_grad()
def test_batched_render_matches_single_views(pipeline):
    views = NerfScene(pipeline.scene, pipeline.train_cameras[:3]).views
    views = [replace(view, rays=view.rays._replace(depths=view.rays.depths * 0)) for view in views]
    expected = torch.cat([render_cached_views([view], pipeline.scene.protection) for view in views])
    torch.testing.assert_close(render_cached_views(views, pipeline.scene.protection), expected)


def test_optimized_poses_generate_the_rays_that_the_base_model_trained_on():
    model, camera = build_model(replace(all_methods["nerfacto"].pipeline.model, **TINY_NERFACTO), 1), create_camera()
    model.camera_optimizer.pose_adjustment.data[0] = torch.tensor([0.1, -0.2, 0.05, 0.03, 0.02, -0.04])
    expected, original_pose = generate_camera_rays(camera).flatten(), camera.camera_to_worlds.clone()
    model.camera_optimizer.apply_to_raybundle(expected)
    actual = generate_camera_rays(apply_pose_optimization(model, camera)).flatten()
    torch.testing.assert_close((actual.origins, actual.directions), (expected.origins, expected.directions))
    assert torch.equal(camera.camera_to_worlds, original_pose)


def test_time_estimate_leaves_parameters_and_buffers_unchanged(pipeline):
    scene = NerfScene(pipeline.scene, pipeline.train_cameras[:2])
    (target,) = fit_targets(scene, [toy_target()], "ball")
    objective = BudgetImageObjective(scene, pipeline.scene.protection, target, pipeline.model.governor, Budget(50, 50))
    expected = copy.deepcopy(pipeline.model.state_dict())
    TrainingModule(pipeline.model, [objective]).log_expected_time(step_count=100)
    torch.testing.assert_close(pipeline.model.state_dict(), expected, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in pipeline.model.parameters())


class SynchronizationGuard(TorchDispatchMode):
    """Treats the meta device as an accelerator, and raises on any operation that would synchronize with one.

    The meta device itself raises on reading a value and on data-dependent shapes.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            assert args[2:] == (True,), "blocking copy between devices"
            return args[0]
        if function is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs.get("non_blocking"), "blocking copy between devices"
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **kwargs)


@contextlib.contextmanager
def forbid_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("device", "forbid_synchronization"),
    [("meta", SynchronizationGuard), pytest.param("cuda", forbid_cuda_synchronization, marks=pytest.mark.cuda)],
)
def test_training_step_does_not_synchronize_with_the_device(pipeline, device, forbid_synchronization, monkeypatch):
    monkeypatch.setattr(SurfacePerturbation, "_enable_autocast", contextlib.nullcontext)  # Unavailable on meta.

    def move_to_device(tensors):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors)

    scene = NerfScene(pipeline.scene, pipeline.train_cameras[:3])
    (target,) = fit_targets(scene, [toy_target()], "ball")
    for instance in (target, target.target, scene):
        vars(instance).update(move_to_device(vars(instance)))
    scene.views = [
        replace(view, clean=move_to_device(view.clean), rays=move_to_device(view.rays)) for view in scene.views
    ]
    perturbation = copy.deepcopy(pipeline.scene.protection).to(device)
    objective = BudgetImageObjective(scene, perturbation, target, BudgetController().to(device), Budget(38, 45, 32))
    objective.view_sampler = ViewSampler(scene.clean_images, batch_size=4)
    scene.render_views = lambda indices: render_cached_views([scene.views[index] for index in indices], perturbation)

    target.target.predict(scene.get_clean_views([0]), low_precision=True)  # Uploads the network and its constants.
    torch.manual_seed(1)
    with forbid_synchronization():
        for _ in range(12):  # Enough to select every augmentation.
            sum(objective.compute_losses().values()).backward()
    assert {parameter.grad.device.type for parameter in perturbation.parameters()} == {device}
