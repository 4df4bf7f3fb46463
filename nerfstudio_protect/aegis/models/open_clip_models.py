"""open_clip image-text encoders."""

import open_clip
from torch import Tensor

from nerfstudio_protect.aegis.models.encoders import ImageTextEncoder
from nerfstudio_protect.aegis.targets import Preprocessing
from nerfstudio_protect.errors import ModelLoadError
from nerfstudio_protect.utils.hub import fetch_clip


def load_open_clip_model(name: str, specification: str) -> ImageTextEncoder:
    """Load `specification`, which is "ARCHITECTURE/WEIGHTS" with a pretrained tag or a file path as WEIGHTS."""
    architecture, _, weights = specification.partition("/")
    if not weights or architecture not in open_clip.list_models():
        raise ModelLoadError(f"{name} is not an open_clip model; expected a name like clip:ViT-B-32-quickgelu/openai")
    model = fetch_clip(architecture, weights)
    config = model.visual.preprocess_cfg
    preprocess = Preprocessing(
        size=(config["size"],) * 2 if isinstance(config["size"], int) else tuple(config["size"]),
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        crop_mode="squash" if config["resize_mode"] == "squash" else "center",
    )

    def encode_text(prompts: list[str]) -> Tensor:
        return model.encode_text(open_clip.get_tokenizer(architecture)(prompts))

    return ImageTextEncoder(name, model.visual, preprocess, encode_text, float(model.logit_scale.detach().exp()))
