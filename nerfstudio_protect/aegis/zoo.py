"""Loading of targets and detectors by name."""

import functools
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import torch

from nerfstudio_protect.aegis.targets import Target
from nerfstudio_protect.aegis.voxels.targets import Detector, NetworkDetector
from nerfstudio_protect.errors import InvalidArgumentError, ModelLoadError
from nerfstudio_protect.utils.hub import fetch_config

type Model = Target | Detector

HUB_TAGS = {
    "convnext_tiny": "fb_in1k",
    "deit_small_patch16_224": "fb_in1k",
    "densenet121": "ra_in1k",
    "efficientnet_b0": "ra_in1k",
    "mobilenetv3_large_100": "ra_in1k",
    "resnet18": "a1_in1k",
    "resnet50": "a1_in1k",
    "vgg16": "tv_in1k",
    "vit_base_patch16_224": "augreg2_in21k_ft_in1k",
    "vit_small_patch16_224": "augreg_in21k_ft_in1k",
}
"""The Hub tag of the weights for a timm name without a tag. Other names use the installed timm's default weights."""


def load_targets(names: Sequence[str], label: str | None = None) -> list[Model]:
    """Load models by name. Each is loaded once per process, and repeated names are dropped.

    Args:
        names: Each is a timm name with or without a Hub tag (`resnet18.a1_in1k`); `hf:NAME`, a transformers model on
            the Hub; a directory with a timm or transformers model; `clip:ARCHITECTURE/WEIGHTS`; `detector:resnet`,
            `detector:vgg` or `detector:FILE`; or `module:function`, which returns a `Target` or a `Detector`.
        label: Class name of the scene's content. Open-vocabulary models build their prompts from it.

    Returns:
        The models, in the order of `names`.

    Raises:
        ModelLoadError: A model is unknown or unsupported, or its weights are unavailable or do not match it exactly.
    """
    models = [_load_model(str(name)) for name in dict.fromkeys(names)]
    return [model.with_label(label) if label and isinstance(model, Target) else model for model in models]


def split_targets(models: Sequence[Model]) -> tuple[list[Target], list[Detector]]:
    """Return the image models and the 3D detectors among `models`."""
    targets = [model for model in models if isinstance(model, Target)]
    return targets, [model for model in models if isinstance(model, Detector)]


def check_label(models: Sequence[Model], label: str | None) -> None:
    """Check that every image model among `models` can output `label`.

    Raises:
        InvalidArgumentError: `label` is blank, or a model has no such class.
    """
    if label is None:
        return
    if not label.replace(",", " ").strip():
        raise InvalidArgumentError(f"label must be a non-empty class name, got {label!r}")
    for target in split_targets(models)[0]:
        if not target.has_label(label):
            similar_classes = [name for name in getattr(target, "classes", ()) if label.casefold() in name.casefold()][
                :5
            ]
            hint = (
                f"try {', '.join(map(repr, similar_classes))}"
                if similar_classes
                else "set label to a class name or index, or omit it"
            )
            raise InvalidArgumentError(f"{target.name} has no class {label!r}; {hint}")


@functools.lru_cache(maxsize=16)
@torch.random.fork_rng(devices=[])
def _load_model(name: str) -> Model:
    """Each library is imported only for the names that need it, because the imports take seconds."""
    prefix, _, suffix = name.partition(":")
    if prefix == "clip":
        from nerfstudio_protect.aegis.models.open_clip_models import load_open_clip_model

        return load_open_clip_model(name, suffix)
    if prefix == "detector":
        from nerfstudio_protect.aegis.detector.network import load_network

        return NetworkDetector(name, load_network(suffix))
    if prefix == "hf":
        return _load_repository(name, Path(suffix) if Path(suffix, "config.json").is_file() else suffix)
    if Path(name, "config.json").is_file():
        return _load_repository(name, Path(name))
    if suffix:
        return _import_custom_model(name)
    from nerfstudio_protect.aegis.models import timm_models

    timm_models.check_architecture(name)
    if "." in name or name in HUB_TAGS:
        return _load_repository(name, f"timm/{name}.{HUB_TAGS[name]}" if name in HUB_TAGS else f"timm/{name}")
    return timm_models.load_default_weights(name)


def _load_repository(name: str, source: str | Path) -> Target:
    config = fetch_config(source)
    if "architecture" in config:
        from nerfstudio_protect.aegis.models.timm_models import load_timm_repository

        return load_timm_repository(name, source, config)
    from nerfstudio_protect.aegis.models.transformers_models import load_transformers_model

    return load_transformers_model(name, source)


def _import_custom_model(name: str) -> Model:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ModelLoadError(f"cannot import the target {name}: {error}; add its directory to PYTHONPATH") from error
    model = factory()
    if not isinstance(model, Target | Detector):
        raise ModelLoadError(f"{name} must return a Target or a Detector, got {type(model).__name__}")
    if model.name in (Target.name, Detector.name):
        model.name = name
    return model
