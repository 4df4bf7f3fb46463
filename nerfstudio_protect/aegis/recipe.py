"""The architecture and training settings of a protection. A preset is a TOML file that sets some of these fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.utils.presets import read_preset

PRESETS = "nerfstudio_protect.configs"
DEFAULT_TARGETS = ("vit_base_patch16_224", "resnet50", "vit_small_patch16_224", "resnet18")
BASE_IMAGE_STEPS = 300
"""Added to the default step count if any target is an image model."""
STEPS_PER_TARGET = 300
ADAM_EPSILON = 1e-15
"""Hash table gradients are far smaller than torch's default epsilon."""


@dataclass
class Recipe:
    """Runs store their recipe in config.yml, so field names and literal values are a stored format."""

    fields: Literal["grid", "mlp", "fine-tune"] = "grid"
    """Hash grids, the paper's MLPs, or a trainable copy of the base model (Adv-FT)."""
    perturb: Literal["both", "colour", "density"] = "both"
    """Quantities that the Perturbation Field changes."""
    bounded: Literal["density", "colour", "both", "neither"] = "density"
    """Quantities whose perturbation is bounded."""
    bound: Literal["sensitivity", "fixed", "complement", "random"] = "sensitivity"
    """Source of the bound. "complement" and "random" replace the learned sensitivity after training."""
    fixed_bound: float = 0.5
    """The "fixed" bound, as a fraction of the bound at zero sensitivity."""
    clamp: Literal["soft", "hard"] = "soft"
    """Function that limits a perturbation to its bound."""
    density_scale: Literal["local", "mean"] = "local"
    """Unit of the density bound: each point's own density, which keeps empty space empty, or the scene's mean."""
    losses: Literal["budget", "weighted"] = "budget"
    """A margin loss constrained by the quality budget, or the paper's weighted sum, which has no budget."""
    protection_weight: float = 0.0003
    """Weight of the protection loss in the weighted sum."""
    naturalness_weight: float = 1.0
    """Weight of the naturalness loss in the weighted sum."""
    edits: bool = True
    """Whether training applies random augmentations to the targets' inputs."""
    steps: int = 0
    """Number of training steps; 0 derives it from the number of targets."""
    learning_rate: float = 0.01
    """Adam's initial learning rate, which follows a cosine decay."""

    @property
    def has_budget(self) -> bool:
        return self.losses == "budget"

    def get_step_count(self, target_count: int, has_image_targets: bool) -> int:
        """Return `steps`, or if that is 0, the default for `target_count` targets."""
        return self.steps or BASE_IMAGE_STEPS * has_image_targets + STEPS_PER_TARGET * target_count


def load_recipe(presets: Sequence[str]) -> Recipe:
    """Apply presets to the default recipe.

    Args:
        presets: Names of bundled presets or paths of TOML files. Later ones override earlier ones.

    Returns:
        The combined recipe.

    Raises:
        ProtectError: A preset is missing or invalid, or the combination is unsupported.
    """
    recipe = Recipe(**{key: value for preset in presets for key, value in read_preset(preset, PRESETS, Recipe).items()})
    if recipe.has_budget and (recipe.fields == "fine-tune" or recipe.density_scale == "mean"):
        raise InvalidArgumentError(
            f'fields = "{recipe.fields}" with density_scale = "{recipe.density_scale}" requires losses = "weighted"'
        )
    return recipe
