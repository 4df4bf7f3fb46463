"""Randomly initialized transformers models of each family, and test images."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from nerfstudio_protect.aegis.models.encoders import COCO_CLASSES

LAYER_OPTIONS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION_OPTIONS = LAYER_OPTIONS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
CLASSES = dict(enumerate(["ball, sphere", "lamp", "cup", "book", "plant"]))
SPECIAL_TOKENS = [
    "<unk>",
    "<pad>",
    "<fake_token_around_image>",
    "<image>",
    "<global-img>",
    "<end_of_utterance>",
    "<eos>",
]


def generate_image(height, width, seed=0):
    """Return a smooth random PIL image."""
    noise = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)


def to_tensor(image):
    return torch.tensor(np.array(image)) / 255


def create_tokenizer():
    words = [*SPECIAL_TOKENS, *sorted({"ball", *" ".join(COCO_CLASSES).split()})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <eos>", special_tokens=[("<eos>", words.index("<eos>"))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>", eos_token="<eos>"
    )


def create_classifier():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(id2label=CLASSES, **VISION_OPTIONS))
    return model, transformers.ViTImageProcessor(size={"height": 32, "width": 32})


def create_image_encoder():
    model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION_OPTIONS))
    return model, transformers.BitImageProcessor(size={"shortest_edge": 36}, crop_size=32)


def create_image_text_encoder():
    tokenizer = create_tokenizer()
    text = LAYER_OPTIONS | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=VISION_OPTIONS, projection_dim=16)
    )
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return model, transformers.CLIPProcessor(image_processor, tokenizer)


def create_object_detector():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "d_model": 32}
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=3, id2label=CLASSES, init_std=0.2, **sizes)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    return transformers.DetrForObjectDetection(config), processor


def create_vision_language_model():
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        image_processor, create_tokenizer(), image_seq_len=4, chat_template=template
    )
    text = LAYER_OPTIONS | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "initializer_range": 0.2}
    config = transformers.Idefics3Config(
        vision_config=VISION_OPTIONS, text_config=text, image_token_id=SPECIAL_TOKENS.index("<image>"), pad_token_id=1
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


MODEL_FACTORIES = {
    "classifier": create_classifier,
    "image encoder": create_image_encoder,
    "image-text encoder": create_image_text_encoder,
    "2D detector": create_object_detector,
    "vision-language model": create_vision_language_model,
}


def save_tiny_model(family, directory):
    """Write a model of `family` and its processor, and return `directory` as a target name."""
    torch.manual_seed(0)
    for part in MODEL_FACTORIES[family]():
        part.save_pretrained(directory)
    return str(directory)
