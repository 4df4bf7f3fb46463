"""Hyperparameters of the learned scheme. The field names are stored in weight files and presets."""

from dataclasses import asdict, dataclass

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.utils.presets import read_preset

PRESET_PACKAGE = "nerfstudio_protect.configs.learned"
MESSAGE_LENGTHS = (8, 12, 16, 20, 24, 28, 32)


@dataclass(frozen=True)
class Design:
    """Network architecture and training settings."""

    bits: int
    """Message length."""
    waves: int
    """Number of Fourier features per Gaussian."""
    width: int
    heads: int
    layers: int
    """Point transformer layers, in the extractor and again in the injector."""
    decoder_layers: int
    """Cross-attention layers that predict each Gaussian's perturbation."""
    tokens: int
    patch: int
    """Gaussians in a training patch."""
    batch: int
    steps: int
    learning_rate: float
    picture_size: int
    """Side length of a training render, in pixels."""
    message_weight: float
    """Weight of the message's cross-entropy relative to the render's mean squared error."""

    def __post_init__(self) -> None:
        if self.bits not in MESSAGE_LENGTHS:
            raise InvalidArgumentError(f"bits must be one of {', '.join(map(str, MESSAGE_LENGTHS))}, got {self.bits}")
        if zero_fields := [name for name, value in asdict(self).items() if not value]:
            raise InvalidArgumentError(f"{zero_fields[0]} must be positive, got 0")
        if self.width % self.heads:
            raise InvalidArgumentError(f"width must be a multiple of heads, got {self.width} and {self.heads}")


def load_design(preset: str = "compact", bits: int | None = None) -> Design:
    """Return the compact preset, overridden by `preset` (a name or a path) and by the message length `bits`."""
    values = read_preset("compact", PRESET_PACKAGE, Design) | read_preset(preset, PRESET_PACKAGE, Design)
    return Design(**values | ({} if bits is None else {"bits": bits}))
