from dataclasses import replace

import numpy as np
import pytest
import torch

from nerfstudio_protect.cli import main
from nerfstudio_protect.demo.sample_scene import generate_sample_splats
from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.progressive import PatchGuide, create_optimizer_step, tune
from nerfstudio_protect.watermark.refined_scheme import RefinedScheme
from nerfstudio_protect.watermark.refinement import staged_embedding
from nerfstudio_protect.watermark.refinement.lattice_guide import (
    MIN_MARKED_CONFIDENCE,
    LatticeGuide,
    compute_cell_confidence,
)
from nerfstudio_protect.watermark.refinement.reference_scene import ReferenceScene
from nerfstudio_protect.watermark.refinement.staged_embedding import refine_splats
from tests.watermark.scenes import KEY, PAYLOAD

SCENE = generate_sample_splats(4000)


def decode_payloads(splats):
    return [match.payload for match in find_marks(splats, {KEY: []})]


def test_refinement_gains_3_db_on_held_out_views_and_parts_decode():
    refined_splats, unrefined_splats = (
        refine_splats(SCENE, KEY, PAYLOAD, step_count=200),
        mark_splats(SCENE, KEY, PAYLOAD),
    )
    cameras = pick_cameras(SCENE, 5, 320)
    errors = [
        sum(np.square(render(copy, c) - render(SCENE, c)).sum() for c in cameras)
        for copy in (unrefined_splats, refined_splats)
    ]
    assert 10 * np.log10(errors[0] / errors[1]) > 3
    assert all(
        decode_payloads(refined_splats.take(find_nearest_rows(refined_splats, row, 512))) == [PAYLOAD]
        for row in range(0, 4000, 400)
    )


def test_non_finite_rows_discs_and_large_coordinates_are_preserved():
    arrays = {name: getattr(SCENE, name).copy() for name in ("quats", "opacity_logits", "sh_dc", "sh_rest")}
    arrays["sh_dc"][0], arrays["quats"][1], arrays["sh_rest"][2], arrays["opacity_logits"][3:99] = (
        np.nan,
        0,
        np.nan,
        np.inf,
    )
    arrays["quats"] *= 40
    scene = replace(SCENE, means=SCENE.means.astype(np.float64) + 4e6, log_scales=SCENE.log_scales[:, :2], **arrays)
    refined_splats = refine_splats(scene, KEY, PAYLOAD, step_count=10)
    assert decode_payloads(refined_splats) == [PAYLOAD]
    assert refined_splats.means is scene.means
    np.testing.assert_array_equal(refined_splats.get_finite_mask(), scene.get_finite_mask())
    np.testing.assert_array_equal(refined_splats.log_scales[:2], scene.log_scales[:2])
    np.testing.assert_allclose(refined_splats.quats, scene.quats, atol=0.2)
    np.testing.assert_allclose(refined_splats.sh_rest, scene.sh_rest, atol=0.01)


def test_every_level_of_detail_is_marked():
    levels = (np.arange(len(SCENE)) % 3 == 0).astype(np.uint8)
    marked_splats = RefinedScheme(step_scale=0.005).mark_splats(replace(SCENE, lod_levels=levels), KEY, PAYLOAD).splats
    assert [decode_payloads(marked_splats.take(levels == level)) for level in (0, 1)] == [[PAYLOAD], [PAYLOAD]]


def test_lattice_guide_restores_carriers_after_large_perturbations():
    marked_splats = mark_splats(SCENE, KEY, PAYLOAD)
    is_marked = compute_cell_confidence(marked_splats, KEY, PAYLOAD) > MIN_MARKED_CONFIDENCE
    generator = torch.Generator().manual_seed(0)
    perturbed_gaussians = Gaussians(*map(torch.tensor, list(vars(marked_splats).values())[:6]))
    perturbed_gaussians = perturbed_gaussians.map(
        lambda tensor: tensor + torch.randn(tensor.shape, generator=generator)
    )
    LatticeGuide(marked_splats, KEY, "cpu").apply_constraints(perturbed_gaussians)
    projected_splats = type(marked_splats)(*perturbed_gaussians.map(torch.Tensor.numpy))
    assert is_marked.mean() > 0.85
    assert (compute_cell_confidence(projected_splats, KEY, PAYLOAD)[is_marked] > MIN_MARKED_CONFIDENCE).all()
    assert np.abs(projected_splats.log_scales - marked_splats.log_scales).mean() > 0.3
    assert compute_cell_confidence(SCENE, KEY, PAYLOAD).mean() < 0.2


def test_tune_optimizes_every_patch_for_a_custom_extractor():
    def compute_response(patch):
        return torch.sin(40 * patch.sh_dc[:, 0]).mean()

    reference = ReferenceScene(SCENE)
    gaussians, view = reference.create_parameters({"sh_dc"}), reference.sample_view(0.25)
    guide = PatchGuide(gaussians.means, lambda patch: (1 - compute_response(patch)).square(), size=256, patches=4)
    render_losses = [
        lambda optimized_gaussians: (view.render(optimized_gaussians) - view.render(reference.original)).square().mean()
    ] * 60
    tune(gaussians, guide, render_losses, create_optimizer_step(gaussians, {"sh_dc": 0.01}, 60, 1e-9))
    patches = [find_nearest_rows(SCENE, row, 256) for row in range(0, 4000, 100)]
    assert min(compute_response(gaussians.map(lambda tensor, rows=rows: tensor[rows])) for rows in patches) > 0.5
    assert render_losses[0](gaussians) < 1e-4


@pytest.mark.parametrize(("name", "keeps_rotations"), [("out.ply", False), ("out.splat", True)])
def test_embed_refines_rotations_only_for_lossless_formats(key_workspace, monkeypatch, name, keeps_rotations):
    monkeypatch.setattr(staged_embedding, "STEP_COUNT", 10)
    write_splats(SCENE, f"in{name[3:]}")
    assert (
        main(["embed", f"in{name[3:]}", "-o", name, "--key", str(key_workspace.path), "--message", "R", "--refine"])
        == 0
    )
    assert main(["verify", name, "--key", str(key_workspace.path), "--message", "R"]) == 0
    assert np.array_equal(read_splats(name).quats, read_splats(f"in{name[3:]}").quats) == keeps_rotations
