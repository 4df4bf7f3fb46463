"""Loading of transformers models. Only safetensors weights are read, and no code of the repository runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor, nn

from nerfstudio_protect.aegis.models.encoders import ImageEncoder, ImageTextEncoder
from nerfstudio_protect.aegis.models.object_detector import ObjectDetector
from nerfstudio_protect.aegis.models.vision_language import VisionLanguageModel
from nerfstudio_protect.aegis.rays import ImageBatch, ImageFloat
from nerfstudio_protect.aegis.targets import (
    BatchPreprocessing,
    Classifier,
    NetworkInput,
    Target,
    to_channels_first,
)
from nerfstudio_protect.errors import ModelLoadError
from nerfstudio_protect.utils.hub import fetch_snapshot

LOAD_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class ProcessorPreprocessing(BatchPreprocessing):
    """The model's own image processor, whose torchvision backend is differentiable for float tensors."""

    def __init__(self, directory: Path) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(directory, **LOAD_OPTIONS)

    def __call__(self, images: ImageFloat | ImageBatch) -> NetworkInput:
        batch = to_channels_first(images)
        if not self.processor.do_rescale:  # Such a model expects values in [0, 255].
            batch = 255 * batch
        options = {"do_rescale": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        return self.processor(images=list(batch), **options)["pixel_values"]


class OutputAdapter(nn.Module):
    """Maps pixel values to one row per image with `compute_output(model, pixel_values)`."""

    def __init__(self, model: nn.Module, compute_output: Callable[[Any, NetworkInput], Tensor]) -> None:
        super().__init__()
        self.model, self.compute_output = model, compute_output

    def forward(self, pixel_values: NetworkInput) -> Float[Tensor, "batch outputs"]:
        return self.compute_output(self.model, pixel_values)


def load_transformers_model(name: str, source: str | Path) -> Target:
    """Load the model in the directory or Hub repository `source`. Its config selects the kind of target.

    Raises:
        ModelLoadError: The model is unavailable, does not take images, needs remote code, or lacks safetensors weights.
    """
    directory = source if isinstance(source, Path) else fetch_snapshot(source)
    if not any(directory.glob("*.safetensors")):
        raise ModelLoadError(f"{name} has no safetensors weights; other formats can run code and are not loaded")
    try:
        with _suppress_transformers_output(), torch.no_grad():
            target = _create_target(name, directory)
            if not target.is_slow:  # Detect a model that needs more inputs than pixel values before any long work.
                target.read(torch.zeros(64, 64, 3))
    except ModelLoadError:
        raise
    except Exception as error:  # transformers raises many types for invalid or unsupported files.
        if "trust_remote_code" in str(error):
            raise ModelLoadError(f"{name} needs code from its repository, which is never run") from error
        cause = " ".join(str(error).split())
        raise ModelLoadError(f"cannot load {name} as an image model: {type(error).__name__}: {cause:.200}") from error
    return target


def _create_target(name: str, directory: Path) -> Target:
    config = transformers.AutoConfig.from_pretrained(directory, **LOAD_OPTIONS)
    architecture = next(iter(config.architectures or ()), "")
    load_model = functools.partial(_load_weights, name, directory)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and architecture.endswith("Generation"):
        processor = transformers.AutoProcessor.from_pretrained(directory, **LOAD_OPTIONS)
        processor.image_processor.do_image_splitting = False  # Tiling multiplies the cost by up to 17.
        return VisionLanguageModel(name, load_model(transformers.AutoModelForImageTextToText), processor)
    preprocess = ProcessorPreprocessing(directory)
    classes = [config.id2label.get(index, f"class {index}") for index in range(config.num_labels)]
    if "ForImageClassification" in architecture:
        network = OutputAdapter(load_model(transformers.AutoModelForImageClassification), _compute_class_logits)
        return Classifier(name, network, preprocess, classes)
    if architecture.endswith("ForObjectDetection"):
        _backport_timm_feature_indices()
        network = OutputAdapter(load_model(transformers.AutoModelForObjectDetection), _compute_detection_logits)
        return ObjectDetector(name, network, preprocess, classes)
    if type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
        model = load_model(transformers.AutoModelForZeroShotImageClassification)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **LOAD_OPTIONS)
        network, logit_scale = OutputAdapter(model, _compute_image_features), float(model.logit_scale.exp())
        return ImageTextEncoder(
            name, network, preprocess, functools.partial(_encode_text, model, tokenizer), logit_scale
        )
    return ImageEncoder(name, OutputAdapter(load_model(transformers.AutoModel), _compute_embeddings), preprocess)


def _load_weights(name: str, directory: Path, auto_class: Any) -> Any:
    """Raise ModelLoadError for missing weights, which transformers would initialize randomly."""
    options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
    model, loading_info = auto_class.from_pretrained(directory, **options, **LOAD_OPTIONS)
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys and all(key.startswith("pooler.") for key in missing_keys):
        model.pooler = None  # Self-supervised ViT checkpoints have no pooler.
    elif missing_keys:
        raise ModelLoadError(f"the weights of {name} lack {len(missing_keys)} tensors, such as {missing_keys[0]}")
    return model


def _compute_class_logits(model: Any, pixel_values: NetworkInput) -> Tensor:
    return model(pixel_values=pixel_values).logits


def _compute_detection_logits(model: Any, pixel_values: NetworkInput) -> Tensor:
    """Return the greatest log-odds of each class over all queries."""
    logits, class_count = model(pixel_values=pixel_values).logits.float(), model.config.num_labels
    if logits.shape[2] > class_count:  # DETR has a softmax with a "no object" class. Others have a sigmoid per class.
        log_probabilities = logits.log_softmax(dim=2)[..., :class_count]
        logits = log_probabilities - torch.log(1e-6 - log_probabilities.expm1())
    return logits.amax(dim=1)


def _compute_image_features(model: Any, pixel_values: NetworkInput) -> Tensor:
    return model.get_image_features(pixel_values=pixel_values).pooler_output


def _compute_embeddings(model: Any, pixel_values: NetworkInput) -> Tensor:
    """Return the pooled output, or the class token of a model that has none."""
    outputs = model(pixel_values=pixel_values)
    return outputs.pooler_output.flatten(1) if "pooler_output" in outputs else outputs.last_hidden_state[:, 0]


def _encode_text(model: Any, tokenizer: Any, prompts: list[str]) -> Tensor:
    # SigLIP pools the last position, and was trained with all positions filled.
    is_siglip = model.config.model_type.startswith("siglip")
    max_length = model.config.text_config.max_position_embeddings
    padding = "max_length" if is_siglip else "longest"
    tokens = tokenizer(prompts, padding=padding, max_length=max_length, truncation=True, return_tensors="pt")
    return model.get_text_features(**tokens.to(model.device)).pooler_output


@functools.cache
def _backport_timm_feature_indices() -> None:
    """Add the "index" entry, which transformers' timm backbones need, to the feature information of timm 0.6.7."""
    from timm.models.features import FeatureInfo

    original_init = FeatureInfo.__init__

    def initialize_with_indices(self: Any, feature_info: list[dict], out_indices: tuple[int, ...]) -> None:
        original_init(self, [{"index": index} | entry for index, entry in enumerate(feature_info)], out_indices)

    FeatureInfo.__init__ = initialize_with_indices


@contextlib.contextmanager
def _suppress_transformers_output() -> Iterator[None]:
    """Hide the loading report and its progress bar. `_load_weights` checks what the report would show."""
    logging = transformers.utils.logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
