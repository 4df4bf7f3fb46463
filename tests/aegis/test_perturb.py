"""Protection of splat files, through `perturb` and its command."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nerfstudio_protect.aegis import perturb as perturb_module
from nerfstudio_protect.aegis.evaluation import splat_views
from nerfstudio_protect.aegis.evaluation.result import evaluate_models
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.aegis.training import splat_scene
from nerfstudio_protect.aegis.training.splat_scene import SplatScene
from nerfstudio_protect.splats.cameras import generate_sphere_directions, pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc, concatenate_splats
from nerfstudio_protect.utils.metrics import compute_psnr
from nerfstudio_protect.watermark.embedding import embed
from nerfstudio_protect.watermark.keys import create_key
from tests.aegis.helpers import BLOBS, TOY, randomize_weights, toy_target

VIEW_COUNT = 4


def create_ball_splats(count=3000):
    """Return an opaque sphere whose brightness is slightly below the toy target's threshold."""
    rng = np.random.default_rng(0)
    arrays = (
        generate_sphere_directions(count),
        rng.normal(-2.8, 0.2, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.normal(3, 0.5, count),
        colors_to_sh_dc(rng.normal([0.61, 0.515, 0.42], 0.01, (count, 3))),
        rng.normal(0, 0.002, (count, 3, 3)),
    )
    return Splats(*(array.astype(np.float32) for array in arrays))


@pytest.fixture(autouse=True)
def source_path(tmp_path, monkeypatch):
    """Change to a directory that contains ball.ply, and reduce the number and size of the views."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(perturb_module, "TRAINING_VIEW_COUNT", 48)
    monkeypatch.setattr(splat_scene, "TRAINING_SHORT_SIDE", 32)
    monkeypatch.setattr(splat_views, "VIEW_SIZE", 64)
    monkeypatch.setattr(splat_views.compare_splats, "__defaults__", (VIEW_COUNT,))
    write_splats(create_ball_splats(), "ball.ply")
    return tmp_path / "ball.ply"


def count_correct_views(path):
    comparison = splat_views.compare_splats(read_splats("ball.ply"), read_splats(path), VIEW_COUNT)
    return evaluate_models(comparison, [toy_target()], "ball", torch.device("cpu")).scores[0].counts["none"].top1_after


def test_command_protects_a_file_also_after_conversion_and_embedding(run_cli, tmp_path):
    options = "--targets", TOY, "--label", "ball", "--closeness", 28, "--steps", 120
    exit_status, stdout, stderr = run_cli("perturb", "ball.ply", "-o", "public.ply", *options)
    assert exit_status == 0, stderr
    assert f'toy predicts "ball" for 0 of {VIEW_COUNT} views ({VIEW_COUNT} unprotected)' in stdout
    assert "Expected training time" in stderr

    original, protected = read_splats("ball.ply"), read_splats("public.ply")
    assert 28 <= splat_views.compare_splats(original, protected, VIEW_COUNT).psnr < 29
    for name in ("means", "log_scales", "quats", "sh_rest"):
        assert np.array_equal(getattr(original, name), getattr(protected, name)), name
    write_splats(protected, "public.sog")
    embed("public.ply", "marked.ply", create_key(tmp_path / "studio.key"), "ACME")
    assert [count_correct_views(path) for path in ("ball.ply", "public.sog", "marked.ply")] == [VIEW_COUNT, 0, 0]


def test_budget_holds_for_the_written_file_in_a_lossy_format():
    result = perturb_module.perturb("ball.ply", "public.spz", [TOY], closeness=30, object_closeness=33, steps=10)
    comparison = splat_views.compare_splats(read_splats("ball.ply"), read_splats("public.spz"), VIEW_COUNT)
    assert 33 <= comparison.object_psnr == result.comparison.object_psnr < 34


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("-o ball.ply --overwrite", "it is an input"),
        ("-o existing.ply", "pass --overwrite"),
        ("-o public.obj", "public.obj"),
        ("-o public.ply --closeness 5", "closeness must be from 15 to 60 dB, got 5.0"),
        ("-o public.ply --steps -1", "steps must not be negative"),
        ("-o public.ply --label teapot", "teapot"),
        (f"-o public.ply --targets {BLOBS}", "is a 3D detector"),
        ("-o public.splat --closeness 60", "before any perturbation"),
    ],
)
def test_invalid_options_are_rejected_before_training(run_cli, tmp_path, monkeypatch, options, expected_message):
    monkeypatch.delattr(perturb_module, "train_splat_perturbation")
    (tmp_path / "existing.ply").write_text("existing")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    exit_status, _, stderr = run_cli("perturb", "ball.ply", "--targets", TOY, *options.split())
    assert exit_status == 2
    assert expected_message in stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def create_perturbed_scene(splats, device="cpu"):
    torch.manual_seed(0)
    perturbation = randomize_weights(SurfacePerturbation(Recipe(), camera_count=0), 0.2).to(device)
    scene = SplatScene(splats, pick_cameras(splats, 2, 32), perturbation)
    scene.fit_domain(perturbation)
    return scene


def test_exported_splats_render_as_in_training_far_from_the_origin_and_with_non_finite_rows():
    splats = create_ball_splats()
    splats = replace(splats, means=splats.means.astype(np.float64) + 4e6)
    splats.means[0], splats.sh_dc[1], splats.opacity_logits[2:4] = np.nan, np.inf, (np.inf, -np.inf)
    scene = create_perturbed_scene(splats)
    exported_splats, expected = scene.export_splats(), scene.render_views([0])[0].detach()
    rgba = render(exported_splats, scene.cameras[0])
    assert (
        compute_psnr(rgba[..., :3] + 1 - rgba[..., 3:], expected)
        > 60
        > 40
        > compute_psnr(scene.clean_images[0], expected)
    )
    assert np.array_equal(exported_splats.get_finite_mask(), splats.get_finite_mask())
    assert exported_splats.opacities[3] < 1e-4


def test_coarser_levels_of_detail_get_the_same_perturbation():
    ball = create_ball_splats()
    levels = np.repeat(np.uint8([0, 1]), len(ball))
    exported_splats = create_perturbed_scene(
        replace(concatenate_splats([ball, ball]), lod_levels=levels)
    ).export_splats()
    for values in (exported_splats.sh_dc, exported_splats.opacity_logits):
        np.testing.assert_allclose(values[levels == 1], values[levels == 0], atol=1e-4)
    assert np.abs(exported_splats.sh_dc[levels == 1] - ball.sh_dc).mean() > 0.01


@pytest.mark.cuda
def test_cuda_renders_and_gradients_match_the_cpu():
    images, gradients = [], []
    for device in ("cpu", "cuda"):
        scene = create_perturbed_scene(create_ball_splats(), device)
        batch = scene.render_views([0, 1])
        images.append(batch.detach().cpu())
        (gradient,) = torch.autograd.grad(batch.square().sum(), scene.perturbation.perturbation.head.weight)
        gradients.append(gradient.cpu().flatten())
    assert compute_psnr(*images) > 50
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
