"""The models that an audit uses by default, in addition to the targets of training."""

import re
from collections.abc import Sequence

DEFAULT_DETECTORS = ("detector:resnet", "detector:vgg")
TRANSFER_MODEL_CANDIDATES = (
    {"convnext_tiny": "convnext.tiny", "vgg16": "vgg16"},
    {"mobilenetv3_large_100": "mobilenet", "vgg16": "vgg16"},
    {"clip:ViT-B-32-quickgelu/openai": "vit-b-32|clip.*patch32", "hf:google/siglip-base-patch16-224": "siglip"},
    {"hf:facebook/dinov2-small": "dinov2.small", "hf:facebook/dinov2-base": "dinov2.base"},
    {"hf:HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm"},
)
"""Candidates for each transfer model, in order of preference, each with a pattern that matches its other names."""


def select_default_transfer_models(target_names: Sequence[str]) -> list[str]:
    """Return two classifiers, an image-text encoder, an image encoder and a VLM that are not in `target_names`."""
    transfer_models = []
    for candidates in TRANSFER_MODEL_CANDIDATES:
        unseen_names = [
            name
            for name, pattern in candidates.items()
            if not any(re.search(pattern, target_name, re.IGNORECASE) for target_name in target_names)
        ]
        transfer_models += unseen_names[:1]
    return transfer_models
