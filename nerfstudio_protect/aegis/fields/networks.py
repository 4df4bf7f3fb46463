"""The Perturbation and Sensitivity Fields, as hash grids and as the paper's MLPs.

Points are in the unit cube. A Perturbation Field returns unbounded RGB and density perturbations, and a Sensitivity
Field returns a logit. Attribute names are checkpoint keys.
"""

from typing import Literal

import torch
from jaxtyping import Float, Int
from nerfstudio.field_components.encodings import HashEncoding, NeRFEncoding
from nerfstudio.field_components.mlp import MLP
from torch import Tensor, nn

from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings

Implementation = Literal["tcnn", "torch"]
Vectors = Float[Tensor, "n 3"]

MAX_GRID_RESOLUTION = 1024
"""Number of cells along each axis of the unit cube, at the finest level."""


class GridPerturbation(nn.Module):
    """A hash grid with bias-free linear layers: its initial output is near zero, and one gain scales it."""

    def __init__(self, implementation: Implementation) -> None:
        super().__init__()
        self.grid = HashEncoding(4, MAX_GRID_RESOLUTION // 8, MAX_GRID_RESOLUTION, 17, 2, implementation=implementation)
        self.hidden = nn.Linear(self.grid.get_out_dim(), 16, bias=False)
        self.view = nn.Linear(3, 16, bias=False)
        self.head = nn.Linear(16, 4, bias=False)
        nn.init.zeros_(self.view.weight)
        accelerate_hash_encodings(self)

    def forward(
        self, points: Vectors, directions: Vectors, camera_indices: Int[Tensor, " n"] | None
    ) -> Float[Tensor, "n 4"]:
        hidden = self.hidden(self.grid(points).float())
        return self.head(torch.addcmul(hidden, hidden, self.view(directions)))


class GridSensitivity(nn.Module):
    """The sum of two coarse hash grid levels."""

    def __init__(self, implementation: Implementation) -> None:
        super().__init__()
        self.grid = HashEncoding(
            2, MAX_GRID_RESOLUTION // 16, MAX_GRID_RESOLUTION // 4, 15, 1, implementation=implementation
        )
        accelerate_hash_encodings(self)

    def forward(self, points: Vectors) -> Float[Tensor, "n 1"]:
        return self.grid(points).float().sum(dim=1, keepdim=True)


class _MlpTrunk(nn.Sequential):
    """A positional encoding of 12 octaves and four ReLU layers of width 256."""

    def __init__(self) -> None:
        encoding = NeRFEncoding(3, 12, 0, 11, include_input=True)
        layers = MLP(encoding.get_out_dim(), 4, 256, out_activation=nn.ReLU(), implementation="torch")
        super().__init__(encoding, layers)


class MlpPerturbation(nn.Module):
    """The paper's G_p. Without `camera_indices` it uses the mean camera embedding."""

    def __init__(self, camera_count: int) -> None:
        super().__init__()
        self.trunk = _MlpTrunk()
        self.density = nn.Linear(256, 1)
        self.feature = nn.Linear(256, 256)
        self.direction = NeRFEncoding(3, 4, 0, 3, include_input=True)
        self.camera = nn.Embedding(camera_count, 4)
        self.hidden = nn.Linear(256 + self.direction.get_out_dim() + self.camera.embedding_dim, 128)
        self.colour = nn.Linear(128, 3)
        for weight in (self.camera.weight, *self.density.parameters(), *self.colour.parameters()):
            nn.init.zeros_(weight)

    def forward(
        self, points: Vectors, directions: Vectors, camera_indices: Int[Tensor, " n"] | None
    ) -> Float[Tensor, "n 4"]:
        features = self.trunk(points)
        if camera_indices is None:
            embedding = self.camera.weight.mean(dim=0).expand(len(points), -1)
        else:
            embedding = self.camera(camera_indices)
        hidden = self.hidden(torch.cat([self.feature(features), self.direction(directions), embedding], dim=1)).relu()
        return torch.cat([self.colour(hidden), self.density(features)], dim=1)


class MlpSensitivity(nn.Sequential):
    """The paper's G_s."""

    def __init__(self) -> None:
        super().__init__(_MlpTrunk(), nn.Linear(256, 1))
