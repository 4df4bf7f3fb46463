"""Image models that a scene is protected against. To add one, subclass `Target` or wrap a network in `Classifier`."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from nerfstudio_protect.aegis.rays import ImageBatch, ImageFloat
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.utils.device import enable_autocast, get_autocast_dtype

type ModelOutput = Any
"""A model's output for one image, such as its logits."""
type ModelOutputs = Tensor | list[ModelOutput]
"""One output per image: the rows of a tensor for a `NetworkTarget`, and a list for any other target."""
NetworkInput = Float[Tensor, "batch 3 input_height input_width"]


class Target(ABC):
    """A frozen image model. A subclass only has to implement `read` and `margin`."""

    name = "target"
    family = "custom model"
    """An audit gives one verdict per family."""
    is_open_vocabulary = False
    """Whether `with_label` accepts any text."""
    is_slow = False
    """Whether one image takes seconds on a CPU. An audit evaluates such a model on fewer images."""

    @abstractmethod
    def read(self, image: ImageFloat, /) -> ModelOutput:
        """Return the differentiable output for an `image` of any size, including the model's preprocessing."""

    @abstractmethod
    def margin(self, output: ModelOutput, clean_output: ModelOutput, /) -> Float[Tensor, ""]:
        """Return a value on the scale of a logit that is positive if `output` is correct, and negative otherwise.

        Args:
            output: Result of `read` for a view.
            clean_output: Result of `read` for the same view without protection.
        """

    def predict(self, images: ImageBatch, low_precision: bool = False) -> ModelOutputs:
        """Return the outputs for `images`. Training sets `low_precision`, which allows bfloat16."""
        return [self.read(image) for image in images]

    def compute_margins(self, outputs: ModelOutputs, clean_outputs: ModelOutputs) -> Float[Tensor, " batch"]:
        """Return `margin` for each pair of `outputs` and `clean_outputs`."""
        return torch.stack([self.margin(*pair) for pair in zip(outputs, clean_outputs, strict=True)])

    def compute_task_losses(self, outputs: ModelOutputs, clean_outputs: ModelOutputs) -> Float[Tensor, " batch"]:
        """Return the model's training loss for each of `outputs`, which the `paper` preset maximizes."""
        return -self.compute_margins(outputs, clean_outputs)

    def has_label(self, label: str) -> bool:
        """Return whether the model can output `label`."""
        return True

    def with_label(self, label: str) -> "Target":
        """Return the target to use for a scene with `label`. Open-vocabulary models build their prompts here."""
        return self

    def fit_ground_truth(self, clean_outputs: ModelOutputs, label: str | None) -> None:
        """Set the ground truth from `label` and the outputs for the clean views. Precedes every other scoring call."""
        return

    def get_ground_truth(self) -> str | None:
        """Return the correct answer, or None if the model does not output class names."""
        return None

    def get_answer(self, output: ModelOutput) -> str | None:
        """Return `output` as text, or None if the model does not output class names."""
        return None

    def is_top_k_correct(self, output: ModelOutput, clean_output: ModelOutput, k: int = 1) -> bool:
        """Return whether one of the `k` best predictions in `output` identifies the scene."""
        return bool(self.margin(output, clean_output) > 0)

    def is_exact_match(self, output: ModelOutput, clean_output: ModelOutput) -> bool:
        """Return whether the prediction in `output` is the ground truth itself, and not only a synonym."""
        return self.is_top_k_correct(output, clean_output)


def split_label(label: str) -> list[str]:
    """Return the case-folded alternatives in a label or class name such as "microphone, mike"."""
    return [part.strip().casefold() for part in label.split(",") if part.strip()]


def concatenate_outputs(batches: Sequence[ModelOutputs]) -> ModelOutputs:
    """Concatenate several results of `Target.predict`."""
    tensors = [batch for batch in batches if isinstance(batch, Tensor)]
    return torch.cat(tensors) if tensors else [output for batch in batches for output in batch]


class FittedTarget:
    """A target with the ground truth of one scene, for training.

    For a `NetworkTarget`, neither loss method synchronizes with the device.
    """

    def __init__(self, target: Target, clean_images: Iterable[ImageFloat], label: str | None) -> None:
        """Fit a shallow copy of `target` to `label` and to `clean_images`, which may differ in size."""
        self.name, self.target = target.name, copy.copy(target)
        with torch.no_grad():
            batches = [self.target.predict(image[None], low_precision=True) for image in clean_images]
            self.clean_outputs = concatenate_outputs(batches)
            self.target.fit_ground_truth(self.clean_outputs, label)

    def compute_margins(self, images: ImageBatch, view_indices: Int[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        """Return the margins of `images`, which are versions of the clean images at `view_indices`."""
        return self.target.compute_margins(*self._get_output_pairs(images, view_indices))

    def compute_task_losses(self, images: ImageBatch, view_indices: Int[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        """Return the task losses of `images`, which are versions of the clean images at `view_indices`."""
        return self.target.compute_task_losses(*self._get_output_pairs(images, view_indices))

    def _get_output_pairs(self, images: ImageBatch, view_indices: Tensor) -> tuple[ModelOutputs, ModelOutputs]:
        outputs = self.target.predict(images, low_precision=True)
        if isinstance(self.clean_outputs, Tensor):
            return outputs, self.clean_outputs[view_indices]
        return outputs, [self.clean_outputs[index] for index in view_indices.tolist()]


class NamedModel(Protocol):
    name: str


def compute_unit_gradient(model: NamedModel, margin: Float[Tensor, "*batch"], inputs: Tensor) -> Tensor:
    """Return the gradient of `margin` with respect to `inputs`, normalized so that all models have equal weight.

    Args:
        model: The target or detector that computed `margin`.
        margin: A scalar, or one value per item of `inputs`, in which case each item's gradient has unit norm.
        inputs: The images or the grid that `model` received.

    Raises:
        InvalidArgumentError: `margin` has no gradient.
    """
    if not margin.requires_grad:
        raise InvalidArgumentError(
            f"the margin of {model.name} has no gradient; its read method must be differentiable"
        )
    gradient = torch.autograd.grad(margin.sum(), inputs)[0].nan_to_num(0, 0, 0)
    norm = torch.linalg.vector_norm(gradient, dim=tuple(range(margin.dim(), gradient.dim())), keepdim=True)
    return gradient / (norm + 1e-20)


class BatchPreprocessing(ABC):
    """Differentiable preprocessing that accepts a batch. Any other callable receives one image at a time."""

    @abstractmethod
    def __call__(self, images: ImageFloat | ImageBatch) -> NetworkInput:
        """Return the network input for one image or for a batch."""


def to_channels_first(images: ImageFloat | ImageBatch) -> Float[Tensor, "batch 3 height width"]:
    """Convert one image or a batch to torch's layout."""
    return images.reshape(-1, *images.shape[-3:]).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Preprocessing(BatchPreprocessing):
    """The evaluation transform of timm and open_clip (resize, center crop, normalize), made differentiable."""

    size: tuple[int, int] = (224, 224)
    """Output height and width."""
    crop_fraction: float = 1.0
    """Ratio of `size` to the size before cropping: timm's `crop_pct`."""
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_mode: Literal["center", "squash", "border"] = "center"
    """As in timm: fit the short side, fit both sides, or fit the long side and pad with `mean`."""

    def __call__(self, images: ImageFloat | ImageBatch) -> NetworkInput:
        batch = to_channels_first(images)
        size = self._get_resized_size(batch.shape[2:])
        batch = functional.interpolate(batch, size, mode=self.interpolation, antialias=True).clamp(0, 1)
        mean, std = (_get_channel_constants(tuple(values), batch.device) for values in (self.mean, self.std))
        padding = []  # Negative padding crops.
        for resized_length, length in zip(size[::-1], self.size[::-1], strict=True):
            excess = resized_length - length
            start = round(excess / 2) if excess > 0 else math.ceil(excess / 2)
            padding += [-start, start - excess]
        return functional.pad((batch - mean) / std, padding)

    def _get_resized_size(self, image_size: Sequence[int]) -> list[int]:
        lengths = [int(length / self.crop_fraction) for length in self.size]
        if self.crop_mode == "squash":
            return lengths
        scales = [length / image_length for length, image_length in zip(lengths, image_size, strict=True)]
        if self.crop_mode == "border":
            return [max(1, round(length * min(scales))) for length in image_size]
        return [int(length * max(scales) + 1e-6) for length in image_size]


@functools.cache
def _get_channel_constants(values: tuple[float, ...], device: torch.device) -> Float[Tensor, "3 1 1"]:
    """Cached because a copy to the device synchronizes with it."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)[:, None, None]


class NetworkTarget(Target):
    """A frozen torch network that maps a batch of preprocessed images to one row per image, on the images' device.

    A subclass's `margin` must support `torch.vmap`, and therefore must not branch on tensor values.
    """

    def __init__(self, name: str, network: nn.Module, preprocess: Callable[[ImageFloat], NetworkInput]) -> None:
        """`preprocess` maps one image to a batch of size 1."""
        self.name, self.preprocess = name, preprocess
        self.network = network.eval().requires_grad_(False)
        self._low_precision_networks: dict[torch.device, nn.Module] = {}

    def read(self, image: ImageFloat, /) -> ModelOutput:
        return self.predict(image[None])[0]

    def predict(self, images: ImageBatch, low_precision: bool = False) -> Tensor:
        if isinstance(self.preprocess, BatchPreprocessing):
            batch = self.preprocess(images)
        else:
            batch = torch.cat([self.preprocess(image) for image in images])
        device = images.device
        dtype = get_autocast_dtype(device) if low_precision else torch.float32
        if dtype == torch.float32:
            return self.network.to(device)(batch)
        if device not in self._low_precision_networks:
            self._low_precision_networks[device] = copy.deepcopy(self.network).to(device, dtype)
        with enable_autocast(device):
            return self._low_precision_networks[device](batch.to(dtype, memory_format=torch.channels_last)).float()

    def compute_margins(self, outputs: ModelOutputs, clean_outputs: ModelOutputs) -> Float[Tensor, " batch"]:
        return torch.vmap(self.margin)(outputs, clean_outputs)


class Classifier(NetworkTarget):
    """A network that returns logits. Without a label, the ground truth is its most frequent clean prediction."""

    family = "classifier"
    synonym_probability_ratio = 0.5
    """A class with this fraction of the best class's mean clean probability is a synonym: "notebook" for "laptop"."""

    def __init__(
        self, name: str, network: nn.Module, preprocess: Callable[[ImageFloat], NetworkInput], classes: Sequence[str]
    ) -> None:
        """`classes` has one name per logit. A name may list alternatives, as in "microphone, mike"."""
        super().__init__(name, network, preprocess)
        self.classes = list(classes)

    def has_label(self, label: str) -> bool:
        return bool(self._find_class_indices(label))

    def fit_ground_truth(self, clean_outputs: ModelOutputs, label: str | None) -> None:
        logits = torch.stack(list(clean_outputs))
        probabilities = self._compute_probabilities(logits).mean(dim=0)
        votes = torch.bincount(logits.argmax(dim=1), minlength=len(probabilities)) + probabilities
        self._label_indices = [int(votes.argmax())] if label is None else self._find_class_indices(label)
        self._ground_truth = self._label_indices[int(votes[self._label_indices].argmax())]
        # If the views disagree, as in a room, each view's own clean prediction also identifies the scene.
        self._has_several_objects = bool(label is None and votes.max() < len(logits) / 2 and len(votes) > 3)
        top_classes = probabilities.topk(len(probabilities) // 4)
        likely_indices = top_classes.indices[top_classes.values >= self.synonym_probability_ratio * probabilities.max()]
        self._class_range = torch.arange(len(probabilities), device=logits.device)
        is_label = torch.isin(self._class_range, self._class_range[self._label_indices])
        self._is_likely = is_label.index_fill(0, likely_indices, True)
        # An uncertain model has many likely classes, which are not synonyms.
        has_synonyms = is_label[logits.argmax(dim=1)].float().mean() >= 0.5
        self._is_correct = self._is_likely if has_synonyms else is_label

    def margin(self, output: ModelOutput, clean_output: ModelOutput, /) -> Float[Tensor, ""]:
        mask = self._get_identifying_classes(clean_output)
        return output.where(mask, -torch.inf).logsumexp(dim=0) - output.where(~mask, -torch.inf).logsumexp(dim=0)

    def compute_task_losses(self, outputs: ModelOutputs, clean_outputs: ModelOutputs) -> Float[Tensor, " batch"]:
        return -torch.as_tensor(outputs).log_softmax(dim=1)[:, self._ground_truth]

    def get_ground_truth(self) -> str:
        return self.classes[self._ground_truth]

    def get_answer(self, output: ModelOutput) -> str:
        return self.classes[int(output.argmax())]

    def is_top_k_correct(self, output: ModelOutput, clean_output: ModelOutput, k: int = 1) -> bool:
        return int((output > output[self._is_correct].max()).sum()) < k

    def is_exact_match(self, output: ModelOutput, clean_output: ModelOutput) -> bool:
        return int(output.argmax()) in self._label_indices

    def _find_class_indices(self, label: str) -> list[int]:
        """Return the classes whose name or index is one of the alternatives in `label`."""
        names = set(split_label(label))
        return [index for index, text in enumerate(self.classes) if names & {str(index), *split_label(text)}]

    def _compute_probabilities(self, logits: Float[Tensor, "views classes"]) -> Float[Tensor, "views classes"]:
        return logits.softmax(dim=1)

    def _get_identifying_classes(self, clean_output: ModelOutput) -> Bool[Tensor, " classes"]:
        """Return a mask of the classes that training suppresses for the view with `clean_output`."""
        if self._has_several_objects:
            return self._is_likely | (self._class_range == clean_output.argmax())
        return self._is_likely
