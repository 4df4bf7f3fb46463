"""timm classifiers."""

import socket
from collections.abc import Sequence
from pathlib import Path

import timm
from torch import nn
from torchvision.models import ResNet18_Weights

from nerfstudio_protect.aegis.targets import Classifier, Preprocessing
from nerfstudio_protect.errors import ModelLoadError
from nerfstudio_protect.utils.hub import fetch_weights

DOWNLOAD_TIMEOUT_SECONDS = 60
IMAGENET_CLASSES = ResNet18_Weights.DEFAULT.meta["categories"]


def check_architecture(name: str) -> None:
    """Raise ModelLoadError unless `name`, without its Hub tag, is an architecture of the installed timm."""
    if not timm.is_model(name.partition(".")[0]):
        raise ModelLoadError(
            f"{name!r} is neither a model of timm {timm.__version__} nor a directory with a config.json; "
            "specify a transformers model as hf:NAME"
        )


def load_timm_repository(name: str, source: str | Path, config: dict) -> Classifier:
    """Load the classifier in the directory or Hub repository `source`, whose config.json is `config`."""
    weights = fetch_weights(source)
    try:
        network = timm.create_model(config["architecture"], num_classes=config["num_classes"])
        network.load_state_dict(weights)
    except (RuntimeError, KeyError, ValueError) as error:
        raise ModelLoadError(f"the weights of {name} do not match any model of timm {timm.__version__}") from error
    return _create_classifier(name, network, config.get("pretrained_cfg", {}), config.get("label_names"))


def load_default_weights(name: str) -> Classifier:
    """Load the architecture `name` with the weights at timm's own URL."""
    hint = f"specify a Hub tag, as in {name}.TAG, or a directory"
    if not timm.is_model_pretrained(name):
        raise ModelLoadError(f"timm has no weights for {name}; {hint}")
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torch.hub has no timeout parameter.
    try:
        network = timm.create_model(name, pretrained=True)
    except (OSError, RuntimeError) as error:
        raise ModelLoadError(f"cannot download the weights of {name} ({error!s:.100}); {hint}") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return _create_classifier(name, network, {}, None)


def _create_classifier(name: str, network: nn.Module, overrides: dict, classes: Sequence[str] | None) -> Classifier:
    class_count = network.num_classes
    if not isinstance(class_count, int) or class_count < 2:
        raise ModelLoadError(f"{name} is not a classifier: num_classes is {class_count}")
    if not classes:
        is_imagenet = class_count == len(IMAGENET_CLASSES)
        classes = IMAGENET_CLASSES if is_imagenet else [f"class {index}" for index in range(class_count)]
    config = vars(network)["default_cfg"] | overrides
    preprocess = Preprocessing(
        size=tuple(config["input_size"][1:]),
        crop_fraction=config.get("crop_pct") or 0.875,
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        crop_mode=config.get("crop_mode") or "center",
    )
    return Classifier(name, network, preprocess, classes)
