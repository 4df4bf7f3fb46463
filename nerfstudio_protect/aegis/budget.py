"""The quality budget: lower bounds on the PSNR of protected renders against clean ones."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.errors import InvalidArgumentError

DEFAULT_PSNR, DEFAULT_CHROMA_PSNR, DEFAULT_OBJECT_PSNR = 38.0, 45.0, 32.0
MIN_PSNR, MAX_PSNR = 15, 60


@dataclass(frozen=True)
class Budget:
    """All values are in dB."""

    psnr: float
    """Minimum PSNR over whole frames."""
    chroma_psnr: float
    """Minimum PSNR of the error's chroma, over the pixels that the scene covers."""
    object_psnr: float = 0.0
    """Minimum PSNR over the pixels that the scene covers."""

    @property
    def max_mse(self) -> float:
        return _psnr_to_mse(self.psnr)

    @property
    def max_chroma_mse(self) -> float:
        return _psnr_to_mse(self.chroma_psnr)

    @property
    def max_object_mse(self) -> float:
        return _psnr_to_mse(self.object_psnr)

    def raise_psnr_bounds(self, decibels: float) -> "Budget":
        """Return a budget with every bound raised by `decibels`."""
        return Budget(self.psnr + decibels, self.chroma_psnr + decibels, self.object_psnr + decibels)


def create_budget(closeness: float, tint: float, object_closeness: float | None = None) -> Budget:
    """Validate the user's quality options and combine them.

    Args:
        closeness: Minimum PSNR over whole frames, in dB.
        tint: Minimum chroma PSNR over covered pixels, in dB.
        object_closeness: Minimum PSNR over covered pixels, in dB. The default is 32, reduced by as much as `closeness`
            is below its own default of 38.

    Returns:
        The budget.

    Raises:
        InvalidArgumentError: A value is outside 15 to 60 dB.
    """
    for name, value in {"closeness": closeness, "tint": tint, "object-closeness": object_closeness}.items():
        if value is not None and not MIN_PSNR <= value <= MAX_PSNR:
            raise InvalidArgumentError(f"{name} must be from {MIN_PSNR} to {MAX_PSNR} dB, got {value}")
    if object_closeness is None:
        object_closeness = DEFAULT_OBJECT_PSNR - max(0, DEFAULT_PSNR - closeness)
    return Budget(closeness, tint, object_closeness)


def extract_chroma(rgb: Float[Tensor, "*pixels 3"]) -> Float[Tensor, "*pixels 3"]:
    """Subtract each pixel's mean over R, G and B."""
    return rgb - rgb.mean(dim=-1, keepdim=True)


def _psnr_to_mse(psnr: float) -> float:
    return 10 ** (-psnr / 10)
