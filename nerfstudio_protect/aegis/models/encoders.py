"""Image encoders, which are evaluated by retrieval, and image-text encoders, which are evaluated zero-shot."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from nerfstudio_protect.aegis.models.gallery import render_default_gallery
from nerfstudio_protect.aegis.rays import ImageBatch, ImageUInt8
from nerfstudio_protect.aegis.targets import (
    BatchPreprocessing,
    Classifier,
    ModelOutput,
    ModelOutputs,
    NetworkTarget,
    Target,
    split_label,
)

LOGITS_PER_COSINE = 20.0
COCO_CLASSES = [name for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]


class ImageEncoder(NetworkTarget):
    """A network that returns embeddings.

    It is correct on a view if the nearest neighbor, among the scene's other clean views and a gallery of views of other
    scenes, is a view of the scene.
    """

    family = "image encoder"

    def __init__(self, name: str, network: nn.Module, preprocess: BatchPreprocessing) -> None:
        super().__init__(name, network, preprocess)
        self._gallery: Sequence[ImageUInt8] = ()
        self._gallery_embeddings: dict[torch.device, Tensor] = {}

    def with_gallery(self, images: Sequence[ImageUInt8]) -> "ImageEncoder":
        """Return a shallow copy whose gallery is `images` instead of the default gallery."""
        encoder = copy.copy(self)
        encoder._gallery, encoder._gallery_embeddings = images, {}
        return encoder

    def predict(self, images: ImageBatch, low_precision: bool = False) -> Float[Tensor, "batch features"]:
        return functional.normalize(super().predict(images, low_precision), dim=1)

    @torch.no_grad()
    def fit_ground_truth(self, clean_outputs: ModelOutputs, label: str | None) -> None:
        self._positives = torch.stack(list(clean_outputs))
        device = self._positives.device
        if device not in self._gallery_embeddings:
            embeddings = [self.read(image.to(device) / 255) for image in self._gallery or render_default_gallery()]
            self._gallery_embeddings[device] = torch.stack(embeddings)
        self._negatives = self._gallery_embeddings[device]

    def margin(self, output: ModelOutput, clean_output: ModelOutput, /) -> Float[Tensor, ""]:
        query = LOGITS_PER_COSINE * output
        return self._compute_positive_similarity(query, clean_output) - (self._negatives @ query).amax()

    def is_top_k_correct(self, output: ModelOutput, clean_output: ModelOutput, k: int = 1) -> bool:
        return int((self._negatives @ output > self._compute_positive_similarity(output, clean_output)).sum()) < k

    def _compute_positive_similarity(self, output: ModelOutput, clean_output: ModelOutput) -> Float[Tensor, ""]:
        """Return the greatest dot product with a clean view, excluding the query's own unless that is the only one."""
        similarities = self._positives @ output
        if len(self._positives) == 1:
            return similarities[0]
        own_index = (self._positives @ clean_output).argmax()
        is_own = torch.arange(len(similarities), device=output.device) == own_index
        return similarities.masked_fill(is_own, -torch.inf).amax()


class ImageTextEncoder(ImageEncoder):
    """A CLIP-like model. `with_label` makes it a zero-shot classifier; without a label it is an image encoder."""

    family = "image-text encoder"
    is_open_vocabulary = True

    def __init__(
        self,
        name: str,
        network: nn.Module,
        preprocess: BatchPreprocessing,
        encode_text: Callable[[list[str]], Float[Tensor, "prompts features"]],
        logit_scale: float,
    ) -> None:
        """`network` is the image tower. `logit_scale` converts a cosine to a logit."""
        super().__init__(name, network, preprocess)
        self._encode_text, self._logit_scale = encode_text, logit_scale
        self._text_embeddings: dict[str, Tensor] = {}

    @torch.no_grad()
    def with_label(self, label: str) -> Target:
        """Return a classifier over `label` and those of COCO's 80 classes that have no word in common with it."""
        alternatives = split_label(label)
        words = {word for alternative in alternatives for word in alternative.split()}
        classes = alternatives + [name for name in COCO_CLASSES if words.isdisjoint(name.split())]
        if new_classes := [name for name in classes if name not in self._text_embeddings]:
            embeddings = self._encode_text([f"a photo of a {name}" for name in new_classes]).cpu()
            self._text_embeddings |= zip(new_classes, functional.normalize(embeddings, dim=1), strict=True)
        weights = self._logit_scale * torch.stack([self._text_embeddings[name] for name in classes])
        return ZeroShotClassifier(self, classes, weights)


class ZeroShotClassifier(Classifier):
    """The logits of an image-text encoder for a fixed list of prompts."""

    family = ImageTextEncoder.family
    synonym_probability_ratio = 0.1
    """Lower than a trained classifier's, because the zero-shot softmax has a low temperature."""

    def __init__(
        self, encoder: ImageTextEncoder, classes: Sequence[str], weights: Float[Tensor, "classes features"]
    ) -> None:
        super().__init__(encoder.name, encoder.network, encoder.preprocess, classes)
        self._encoder, self._get_weights = encoder, functools.cache(weights.to)

    def predict(self, images: ImageBatch, low_precision: bool = False) -> Float[Tensor, "batch classes"]:
        return self._encoder.predict(images, low_precision) @ self._get_weights(images.device).T
