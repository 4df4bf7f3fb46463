"""Storage of trained networks as safetensors, whose loading executes no code."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.watermark.learned.design import Design
from nerfstudio_protect.watermark.learned.networks import Extractor, Injector

FORMAT_VERSION = 1
DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("compact.safetensors")


@dataclass(frozen=True)
class Calibration:
    """The number of unmarked patches measured, their highest detection statistic, and the threshold."""

    patches: int
    highest: float
    threshold: float


class Networks(nn.Module):
    """The extractor and the injector, with their hyperparameters and calibration."""

    def __init__(self, design: Design, calibration: Calibration | None = None) -> None:
        super().__init__()
        self.design = design
        self.calibration = calibration or Calibration(0, 0.0, float("inf"))
        self.extractor, self.injector = Extractor(design), Injector(design)

    @property
    def device(self) -> torch.device:
        return self.extractor.directions.device


def save_networks(networks: Networks, path: Path) -> None:
    """Write `networks` to `path`, with their design and calibration as metadata."""
    header = {"version": FORMAT_VERSION, "design": asdict(networks.design), "calibration": asdict(networks.calibration)}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in networks.state_dict().items()}
    save_file(tensors, path, {"ngsmarker": json.dumps(header)})


def load_networks(path: Path | None = None) -> Networks:
    """Load frozen networks from `path`, by default the packaged compact ones, onto the default device."""
    path = path or DEFAULT_WEIGHTS_PATH
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["ngsmarker"])
        if header["version"] != FORMAT_VERSION:
            raise UnreadableFileError(
                f"{path} has format version {header['version']}, expected {FORMAT_VERSION}; upgrade nerfstudio-protect"
            )
        with torch.device("meta"):
            networks = Networks(Design(**header["design"]), Calibration(**header["calibration"]))
        networks.load_state_dict(load_file(path), assign=True)
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UnreadableFileError(f"{path} does not contain networks from `ns-protect learn`") from error
    return networks.requires_grad_(False).to(get_default_device())
