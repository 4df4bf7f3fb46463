"""A hook that runs before `ns-export gaussian-splat` reads a model.

Upstream: scripts/exporter.py:589 reads the parameters directly and calls no method of the model. It is the only reader
of the properties `colors` and `shs_0`, apart from viewer/utils.py:146, which reads every attribute in `dir(model)`.
"""

from jaxtyping import Float
from nerfstudio.models.splatfacto import SplatfactoModel
from torch import Tensor


class GuardedExportSplatfacto(SplatfactoModel):
    """A splatfacto model that calls `validate_export` before it is exported."""

    def validate_export(self) -> None:
        """Raise an exception if the parameters must not be exported."""
        raise NotImplementedError

    @property
    def colors(self) -> Float[Tensor, "n 3"]:
        self.validate_export()
        return super().colors

    @property
    def shs_0(self) -> Float[Tensor, "n 3"]:
        self.validate_export()
        return super().shs_0

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("colors", "shs_0")]
