"""A 3D region proposal network: a backbone, a feature pyramid, and a head with one anchor per position."""

from pathlib import Path

import torch
from jaxtyping import Float
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.apps.detection.utils.box_coder import BoxCoder
from monai.networks.blocks import Convolution
from monai.networks.nets.resnet import ResNetBlock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from nerfstudio_protect.aegis.voxels.grid import Boxes
from nerfstudio_protect.errors import InvalidArgumentError, ModelLoadError
from nerfstudio_protect.utils.device import enable_autocast

BACKBONES = ("resnet", "vgg")
MAX_STRIDE = 16
ANCHOR_SHAPE = (12, 12, 10)
PYRAMID_CHANNELS = 32


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return Convolution(3, in_channels, out_channels, stride, 3, act="relu", norm="batch", bias=False)


def _create_stages(backbone: str) -> list[nn.Module]:
    """Return three stages with output strides of 4, 8 and 16 voxels."""
    if backbone == "resnet":
        return [
            nn.Sequential(_create_conv(4, 16, 2), _create_conv(16, 32, 2), ResNetBlock(32, 32)),
            nn.Sequential(_create_conv(32, 64, 2), ResNetBlock(64, 64)),
            nn.Sequential(_create_conv(64, 64, 2), ResNetBlock(64, 64)),
        ]
    return [
        nn.Sequential(_create_conv(4, 16, 2), nn.MaxPool3d(2), _create_conv(16, 32), _create_conv(32, 32)),
        nn.Sequential(nn.MaxPool3d(2), _create_conv(32, 64), _create_conv(64, 64), _create_conv(64, 64)),
        nn.Sequential(nn.MaxPool3d(2), _create_conv(64, 64), _create_conv(64, 64)),
    ]


class ProposalNetwork(nn.Module):
    """The attribute names are the keys of stored weights."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        if backbone not in BACKBONES:
            raise InvalidArgumentError(f"backbone must be {' or '.join(BACKBONES)}, got {backbone!r}")
        self.backbone = backbone
        self.stages = nn.ModuleList(_create_stages(backbone))
        self.laterals = nn.ModuleList(nn.Conv3d(channels, PYRAMID_CHANNELS, 1) for channels in (32, 64, 64))
        self.head = _create_conv(PYRAMID_CHANNELS, PYRAMID_CHANNELS)
        self.output = nn.Conv3d(PYRAMID_CHANNELS, 7, 1)
        nn.init.normal_(self.output.weight, std=0.01)
        self.output.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, 0, 0, -5.0]))
        self.anchors = AnchorGeneratorWithAnchorShape([1], [ANCHOR_SHAPE])
        self.coder = BoxCoder((1.0,) * 6)

    def forward(self, grids: Float[Tensor, "batch 4 x y z"]) -> tuple[Float[Tensor, "batch anchors 7"], Boxes]:
        """Return the box and the logit of each anchor, and the anchors."""
        padding = [amount for length in grids.shape[:1:-1] for amount in (0, -length % MAX_STRIDE)]
        grids = functional.pad(grids, padding) if any(padding) else grids
        with enable_autocast(grids.device):
            features, levels = grids.contiguous(memory_format=torch.channels_last_3d), []
            for stage, lateral in zip(self.stages, self.laterals, strict=True):
                features = stage(features)
                levels.append(lateral(features))
            features = levels.pop()
            while levels:
                features = levels.pop() + functional.interpolate(features, scale_factor=2)
            features = self.head(features)
        outputs = self.output(features.float())
        anchors = self.anchors(grids[:1], [outputs])[0]
        rows = outputs.flatten(2).transpose(1, 2)
        boxes = torch.stack([self.coder.decode_single(row[:, :6], anchors) for row in rows])
        return torch.cat([boxes, rows[..., 6:]], dim=-1), anchors


def save_network(network: ProposalNetwork, path: Path) -> None:
    """Write a safetensors file with the convolution kernels in float16, and the backbone's name as metadata."""
    state = {name: value.half() if value.dim() > 1 else value for name, value in network.state_dict().items()}
    save_file({name: value.cpu().contiguous() for name, value in state.items()}, path, {"backbone": network.backbone})


def load_network(name: str) -> ProposalNetwork:
    """Load the packaged weights of the backbone `name`, or the output of `ns-protect learn-detector` at that path.

    Raises:
        ModelLoadError: The file is missing or does not contain a detector.
    """
    path = Path(__file__).with_name(f"{name}.safetensors") if name in BACKBONES else Path(name)
    if not path.is_file():
        raise ModelLoadError(f"detector must be {', '.join(BACKBONES)} or an existing weights file, got {name!r}")
    try:
        with safe_open(path, "pt") as file:
            network = ProposalNetwork(file.metadata()["backbone"])
        network.load_state_dict(load_file(path))
    except (SafetensorError, KeyError, TypeError, RuntimeError, InvalidArgumentError) as error:
        raise ModelLoadError(f"{path} does not contain a detector from ns-protect learn-detector") from error
    return network.eval().requires_grad_(False)
