"""The perturbation modules, their bounds, and the presets that configure them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.aegis.fields.bounds import COLOR_SCALE, soft_clamp
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.fields.volume_perturbation import VolumePerturbation
from nerfstudio_protect.aegis.recipe import PRESETS, Recipe, load_recipe
from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.utils.presets import list_presets
from tests.aegis.helpers import randomize_weights


@given(st.floats(-1e4, 1e4), st.floats(0, 1e3))
def test_soft_clamp_is_bounded_and_preserves_small_values(value, bound):
    clamped_value = float(soft_clamp(torch.tensor(value), torch.tensor(bound)))
    assert abs(clamped_value) <= min(abs(value), bound) * (1 + 1e-5) + 1e-7
    assert clamped_value * value >= 0
    if abs(value) < 0.01 * bound:
        assert clamped_value == pytest.approx(value, rel=1e-3, abs=1e-7)


def compute_surface_deltas(*presets):
    """Return the absolute color and density deltas of a large perturbation at random points, and the sensitivity."""
    torch.manual_seed(0)
    perturbation = randomize_weights(
        SurfacePerturbation(load_recipe(presets), 3), 0.3 if "paper" in presets else 1.0
    ).eval()
    perturbation.mean_density.fill_(4.0)
    points, color, density = torch.randn(500, 3), torch.full((500, 3), 0.5), torch.full((500, 1), 10.0)
    with torch.no_grad():
        new_color, new_density = perturbation(points, points / points.norm(dim=1, keepdim=True), color, density)
        return (new_color - color).abs(), (new_density - density).abs(), perturbation.compute_sensitivity(points)


@pytest.mark.parametrize(("presets", "density_scale"), [((), 10), (("hard-clip",), 10), (("paper",), 4)])
def test_sensitivity_bounds_the_density_change(presets, density_scale):
    _, density, sensitivity = compute_surface_deltas(*presets)
    assert (density <= (1 - sensitivity) * density_scale + 1e-4).all()
    assert (density > 0.9 * (1 - sensitivity) * density_scale).any()


def test_ablation_presets_select_the_perturbed_and_bounded_quantities():
    color, density, sensitivity = compute_surface_deltas()
    assert compute_surface_deltas("colour-only")[1].max() == 0 == compute_surface_deltas("density-only")[0].max()
    assert torch.equal(compute_surface_deltas("colour-only")[0], color)
    assert compute_surface_deltas("bound-neither")[1].max() > 10 < compute_surface_deltas("bound-colour")[1].max()
    for preset in ("bound-colour", "bound-both"):
        assert (compute_surface_deltas(preset)[0] <= (1 - sensitivity) * COLOR_SCALE + 1e-5).all()
    assert (color > (1 - sensitivity) * COLOR_SCALE + 0.01).any()
    assert compute_surface_deltas("fixed-bound")[1].max() == pytest.approx(5, abs=1e-3)
    assert (compute_surface_deltas("complement-bound")[1] <= sensitivity * 10 + 1e-4).all()
    assert (compute_surface_deltas("random-bound")[1] > (1 - sensitivity) * 10 + 1).any()
    assert (compute_surface_deltas("hard-clip")[1] >= density - 1e-4).all()
    assert not torch.equal(compute_surface_deltas("hard-clip")[1], density)


def test_default_recipe_keeps_zero_density_at_zero():
    points = torch.randn(100, 3) * 100
    density = randomize_weights(SurfacePerturbation(Recipe(), 1), 1.0)(
        points, points, torch.rand(100, 3), torch.zeros(100, 1)
    )[1]
    assert (density == 0).all()


def test_camera_embedding_is_used_only_in_training_mode():
    perturbation, points = randomize_weights(SurfacePerturbation(load_recipe(["paper"]), 2), 0.05), torch.rand(20, 3)

    def depends_on_camera():
        first, second = (
            perturbation(points, points, points, points[:, :1], torch.tensor(index))[0] for index in (0, 1)
        )
        return not torch.equal(first, second)

    assert depends_on_camera()
    perturbation.eval()
    assert not depends_on_camera()


def test_presets_override_each_other_and_are_validated(tmp_path):
    assert all(load_recipe([name]) != Recipe() for name in list_presets(PRESETS))
    preset_path = tmp_path / "custom.toml"
    preset_path.write_bytes("\ufeffsteps = 7\r\nprotection_weight = 1\r\n".encode())
    recipe = load_recipe(["paper", str(preset_path)])
    assert (recipe.fields, recipe.steps, recipe.protection_weight) == ("mlp", 7, 1)
    for text in ("stepz = 1", "steps = 1.5", "steps = -1", 'clamp = "firm"', "steps =", 'fields = "fine-tune"'):
        preset_path.write_text(text)
        with pytest.raises(ProtectError):
            load_recipe([str(preset_path)])


def compute_volume_deltas(*presets):
    """Return the mean absolute color and density deltas of occluded points (x > 0) and of visible points (x < 0)."""
    torch.manual_seed(0)
    volume = randomize_weights(VolumePerturbation(load_recipe(presets)), 0.02).eval()
    volume.shade[:, 64:] = 1
    points = (torch.rand(2, 300, 3) * 0.8 + 0.1) * torch.tensor([1, -1])[:, None, None]
    color, density = volume(points, torch.full_like(points, 0.5), torch.full((2, 300, 1), 50.0))
    return (color - 0.5).abs().mean(dim=(1, 2)).tolist(), (density - 50).abs().mean(dim=(1, 2)).tolist()


def test_volume_perturbation_changes_only_occluded_space_except_in_ablations():
    (occluded_color, visible_color), (occluded_density, visible_density) = compute_volume_deltas()
    assert visible_color < 1e-3 < 0.1 < occluded_color
    assert visible_density == 0 < 10 < occluded_density
    occluded_density, visible_density = compute_volume_deltas("complement-bound")[1]
    assert occluded_density < 0.01 < visible_density
    assert compute_volume_deltas("bound-neither")[1][1] > 10
    assert compute_volume_deltas("colour-only")[1] == [0, 0] == compute_volume_deltas("density-only")[0]
