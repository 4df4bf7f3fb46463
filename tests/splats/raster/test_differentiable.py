import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.raster import differentiable, twin
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics


def generate_view(seed, count, degree, width, height):
    """Return Gaussians of all sizes and opacities, some outside the view frustum, and a camera."""
    rng = np.random.default_rng(seed)
    arrays = Gaussians(
        rng.normal(0, 1, (count, 3)),
        rng.normal(-2.2, 0.9, (count, 3)),
        rng.normal(0, 1, (count, 4)),
        rng.normal(1, 4, count),
        rng.normal(0, 1.2, (count, 3)),
        rng.normal(0, 0.3, (count, (degree + 1) ** 2 - 1, 3)),
    )
    pose = np.eye(4)
    pose[:3, :3] = Rotation.random(random_state=seed).as_matrix()
    pose[:3, 3] = 0.1, -0.2, 2.5
    intrinsics = Intrinsics(40.0, 44.0, 0.45 * width, 0.55 * height, width, height, near=0.5)
    return arrays.map(lambda array: torch.tensor(array).float()), torch.tensor(pose).float(), intrinsics


def render_with_gradients(function, gaussians, pose, intrinsics, *options, dtype_or_device=torch.float32):
    gaussians = gaussians.map(lambda tensor: tensor.to(dtype_or_device, copy=True).requires_grad_())
    pose = pose.to(dtype_or_device, copy=True).requires_grad_()
    rgba, depth, info = function(gaussians, pose, intrinsics, *options)
    info["means2d"].retain_grad()
    image = torch.cat([rgba, depth], dim=-1)
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    (image * weights.to(image)).sum().backward()
    gradients = [tensor.grad for tensor in gaussians] + [pose.grad[:3], info["means2d"].grad]
    return image.detach().cpu().double(), [gradient.cpu().double() for gradient in gradients], info


def assert_results_close(actual, expected, tolerance=1e-2):
    # Rounding in another precision may move a pixel across an alpha threshold.
    assert (actual[0] - expected[0]).abs().mean() < 1e-5
    assert (actual[0] - expected[0])[..., :4].abs().max() < 0.02
    for gradient, reference in zip(actual[1], expected[1], strict=True):
        assert (gradient - reference).norm() <= tolerance * reference.norm() + 1e-5
    assert (actual[2]["radii"].cpu() - expected[2]["radii"].cpu()).abs().sum() <= 1


@settings(max_examples=25, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([5, 16, 17, 150, 600]),
    degree=st.integers(0, 4),
    sh_degree=st.integers(0, 4),
    antialiased=st.booleans(),
    image_size=st.tuples(st.integers(20, 70), st.integers(20, 70)),
)
def test_values_and_gradients_match_the_reference(seed, count, degree, sh_degree, antialiased, image_size):
    view = (*generate_view(seed, count, degree, *image_size), sh_degree, antialiased)
    assert_results_close(
        render_with_gradients(rasterise, *view),
        render_with_gradients(twin.rasterise, *view, dtype_or_device=torch.float64),
    )


def test_sh_degree_4_matches_the_reference():
    view = generate_view(0, 100, 4, 33, 31)
    expected = render_with_gradients(twin.rasterise, *view, dtype_or_device=torch.float64)
    assert_results_close(render_with_gradients(rasterise, *view), expected, tolerance=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("antialiased", [False, True])
def test_gsplat_matches_the_cpu_backend(antialiased):
    view = (*generate_view(1, 600, 3, 70, 50), 3, antialiased)
    assert_results_close(
        render_with_gradients(rasterise, *view, dtype_or_device="cuda"), render_with_gradients(rasterise, *view)
    )


@pytest.mark.cuda
def test_cuda_tensors_render_without_gsplat_kernels(monkeypatch):
    view = generate_view(1, 600, 3, 70, 50)
    monkeypatch.setattr(differentiable, "_load_gsplat_kernels", lambda: False)
    actual = render_with_gradients(rasterise, *view, dtype_or_device="cuda")
    assert_results_close(actual, render_with_gradients(rasterise, *view))
    assert actual[2]["radii"].is_cuda and actual[2]["means2d"].absgrad.is_cuda


def test_missing_nvcc_is_reported_with_install_instructions(monkeypatch):
    warnings = []
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", SimpleNamespace(_C=None))
    monkeypatch.setattr(differentiable.logger, "warning", lambda message, *values: warnings.append(message % values))
    assert not differentiable._load_gsplat_kernels.__wrapped__()
    assert "rasterized on the CPU" in warnings[0] and "install CUDA Toolkit" in warnings[0]


def test_absgrad_sums_absolute_pixel_gradients():
    gaussians, pose, intrinsics = generate_view(2, 40, 0, 7, 6)
    gaussians = gaussians.map(torch.Tensor.requires_grad_)
    rgba, _, info = twin.rasterise(gaussians, pose, intrinsics)
    pixels = rgba.sum(dim=-1).flatten()
    expected = sum(torch.autograd.grad(pixel, info["means2d"], retain_graph=True)[0].abs() for pixel in pixels)
    rgba, _, info = rasterise(gaussians, pose, intrinsics)
    rgba.sum().backward()
    assert expected.max() > 0.1
    torch.testing.assert_close(info["means2d"].absgrad, expected, atol=1e-3, rtol=1e-3)


def test_results_do_not_depend_on_thread_count(monkeypatch):
    view = generate_view(3, 20_000, 1, 100, 70)
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", thread_count)
        image, gradients, _ = render_with_gradients(rasterise, *view)
        results.append([image, *gradients])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


def test_empty_scene_renders_a_transparent_image():
    image, gradients, _ = render_with_gradients(rasterise, *generate_view(0, 0, 1, 9, 5))
    assert image.shape == (5, 9, 5)
    assert not image.any()
    assert not gradients[6].any()


def test_arrays_of_different_lengths_raise_value_error():
    gaussians, pose, intrinsics = generate_view(0, 10, 0, 8, 8)
    with pytest.raises(ValueError, match="shapes"):
        rasterise(Gaussians(**vars(gaussians) | {"quats": gaussians.quats[:5]}), pose, intrinsics)
