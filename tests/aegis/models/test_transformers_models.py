"""transformers models as targets, compared with transformers' own pipelines."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nerfstudio_protect.aegis.models.vision_language import MAX_ANSWER_TOKEN_COUNT, QUESTION, ModelResponse
from nerfstudio_protect.aegis.rays import to_uint8
from nerfstudio_protect.aegis.targets import FittedTarget, compute_unit_gradient
from nerfstudio_protect.aegis.zoo import load_targets
from nerfstudio_protect.errors import ModelLoadError
from tests.aegis.models.tiny_models import MODEL_FACTORIES, generate_image, save_tiny_model, to_tensor
from tests.aegis.test_training import SynchronizationGuard

IMAGE = generate_image(40, 56)


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """The directory of a tiny model of each family."""
    return {family: save_tiny_model(family, tmp_path_factory.mktemp("model")) for family in MODEL_FACTORIES}


def generate_batch(count, first_seed=0):
    return torch.stack([to_tensor(generate_image(40, 56, first_seed + index)) for index in range(count)])


def compute_margins_and_gradients(name, device):
    (target,) = load_targets([name], "ball")
    images = generate_batch(2).to(device)
    fitted_target = FittedTarget(target, images, "ball")
    indices = torch.arange(2, device=device)
    margins = fitted_target.compute_margins(images.requires_grad_(), indices)
    gradients = compute_unit_gradient(fitted_target, margins, images)
    return (
        margins.detach().cpu(),
        gradients.cpu(),
        fitted_target.compute_margins(images - 0.2 * gradients, indices).cpu(),
    )


@pytest.mark.parametrize("family", MODEL_FACTORIES)
def test_gradient_step_lowers_the_margin(model_directories, family):
    assert load_targets([f"hf:{model_directories[family]}"], "ball")[0].family == family
    margins, gradients, margins_after_step = compute_margins_and_gradients(model_directories[family], "cpu")
    assert gradients.flatten(1).norm(dim=1).tolist() == pytest.approx([1, 1], abs=1e-3)
    assert (margins_after_step < margins).all()


@pytest.mark.cuda
@pytest.mark.parametrize("family", MODEL_FACTORIES)
def test_cuda_matches_the_cpu(model_directories, family):
    expected, actual = (compute_margins_and_gradients(model_directories[family], device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(actual[0], expected[0], atol=0.5, rtol=0.1)
    assert ((actual[1] * expected[1]).flatten(1).sum(dim=1) > 0.8).all()


@pytest.mark.parametrize("family", ["classifier", "image encoder", "image-text encoder"])
def test_margins_do_not_synchronize_with_the_device(family, tmp_path):
    fitted_target = FittedTarget(
        load_targets([save_tiny_model(family, tmp_path)], "ball")[0], generate_batch(2), "ball"
    )
    for state in (vars(fitted_target), vars(fitted_target.target)):
        state |= {name: value.to("meta") for name, value in state.items() if isinstance(value, torch.Tensor)}
    images, indices = generate_batch(2).to("meta").requires_grad_(), torch.arange(2, device="meta")
    fitted_target.compute_margins(images, indices)  # The first call copies the weights to the device.
    with SynchronizationGuard():
        assert (
            compute_unit_gradient(fitted_target, fitted_target.compute_margins(images, indices), images).shape
            == images.shape
        )


def test_classifier_matches_the_pipeline(model_directories):
    (target,) = load_targets([model_directories["classifier"]])
    expected = transformers.pipeline("image-classification", model_directories["classifier"], device="cpu")(IMAGE)
    probabilities = dict(zip(target.classes, target.read(to_tensor(IMAGE)).softmax(dim=0).tolist(), strict=True))
    assert probabilities == pytest.approx({entry["label"]: entry["score"] for entry in expected}, abs=0.01)
    assert target.has_label("Sphere")


def test_image_encoder_matches_the_pipeline(model_directories):
    pipeline = transformers.pipeline(
        "image-feature-extraction", model_directories["image encoder"], device="cpu", pool=True
    )
    embedding = load_targets([model_directories["image encoder"]])[0].read(to_tensor(IMAGE))
    assert torch.cosine_similarity(embedding, torch.tensor(pipeline(IMAGE)[0]), dim=0) > 0.999


def test_zero_shot_classifier_matches_the_pipeline(model_directories):
    (target,) = load_targets([model_directories["image-text encoder"]], "ball")
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", model_directories["image-text encoder"], device="cpu"
    )
    expected = pipeline(IMAGE, candidate_labels=target.classes, hypothesis_template="a photo of a {}")
    probabilities = dict(zip(target.classes, target.read(to_tensor(IMAGE)).softmax(dim=0).tolist(), strict=True))
    assert probabilities == pytest.approx({entry["label"]: entry["score"] for entry in expected}, rel=0.05)
    assert "sports ball" not in target.classes


def test_object_detector_matches_the_pipeline(model_directories):
    (target,) = load_targets([model_directories["2D detector"]])
    detections = transformers.pipeline("object-detection", model_directories["2D detector"], device="cpu")(
        IMAGE, threshold=0
    )
    top_detection = max(detections, key=lambda detection: detection["score"])
    log_odds, index = target.read(to_tensor(IMAGE)).max(dim=0)
    assert (target.classes[index], float(log_odds.sigmoid())) == (
        top_detection["label"],
        pytest.approx(top_detection["score"], abs=0.01),
    )


def test_object_detector_is_correct_while_it_detects_the_label_among_other_objects(model_directories):
    (target,) = load_targets([model_directories["2D detector"]])
    clean, outranked_logits, undetected_logits = torch.tensor(
        [[3.0, -5, -5, -5, -5], [1, 4, -5, -5, -5], [-1, -5, -5, -5, -5]]
    )
    target.fit_ground_truth([clean], "ball")
    assert target.is_top_k_correct(outranked_logits, clean)
    assert not target.is_top_k_correct(undetected_logits, clean)
    assert target.get_answer(undetected_logits) == "nothing"


def test_vision_language_model_matches_the_pipeline(model_directories):
    (target,) = load_targets([model_directories["vision-language model"]])
    pipeline = transformers.pipeline("image-text-to-text", model_directories["vision-language model"], device="cpu")
    pipeline.processor.image_processor.do_image_splitting = False
    image = generate_image(32, 32)
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]
    (expected,) = pipeline(text=messages, max_new_tokens=MAX_ANSWER_TOKEN_COUNT, return_full_text=False)
    assert target.predict(to_tensor(image)[None])[0].text.strip() == expected["generated_text"].strip() != ""


@pytest.mark.parametrize(
    ("text", "is_correct"),
    [("A black Microphone.", True), ("Two microphones", True), ("Mic.", True), ("A microscope.", False), ("", False)],
)
def test_vision_language_answer_must_contain_the_label_or_a_clean_synonym(model_directories, text, is_correct):
    (target,) = load_targets([model_directories["vision-language model"]])
    logits = torch.zeros(len(target.processor.tokenizer))
    clean = [ModelResponse(logits, answer) for answer in (" A microphone.", "Microphone", " Mic.")]
    target.fit_ground_truth(clean, "studio microphone")
    assert target.is_top_k_correct(ModelResponse(logits, text), clean[0]) == is_correct


def test_retrieval_excludes_the_query_view(model_directories):
    scene, gallery_images = generate_batch(2), generate_batch(3, first_seed=5)
    views = torch.stack([scene[0], 0.99 * scene[0], 0.99 * gallery_images[0]])
    encoder = load_targets([model_directories["image encoder"]])[0].with_gallery(list(to_uint8(gallery_images)))
    outputs = encoder.predict(views)
    encoder.fit_ground_truth(outputs, None)
    assert [encoder.is_top_k_correct(output, output) for output in outputs] == [True, True, False]
    assert (encoder.compute_margins(outputs, outputs) > 0).tolist() == [True, True, False]
    assert not encoder.is_top_k_correct(encoder.read(gallery_images[1]), outputs[0])


def remove_tensor(directory):
    state = load_file(directory / "model.safetensors")
    del state["classifier.weight"]
    save_file(state, directory / "model.safetensors")


def convert_to_pickle(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def require_remote_code(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'executed')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("modify_model", "cause"),
    [
        (remove_tensor, r"lack 1 tensors, such as classifier\.weight"),
        (convert_to_pickle, "has no safetensors weights"),
        (require_remote_code, "needs code from its repository"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"corrupt"), "cannot load"),
        (lambda directory: (directory / "config.json").write_text("{"), "is not a JSON object"),
        (lambda directory: (directory / "preprocessor_config.json").unlink(), "as an image model"),
    ],
)
def test_invalid_model_is_rejected(model_directories, tmp_path, modify_model, cause):
    directory = Path(shutil.copytree(model_directories["classifier"], tmp_path / "model"))
    modify_model(directory)
    with pytest.raises(ModelLoadError, match=cause):
        load_targets([str(directory)])
    assert not (directory / "executed").exists()


def test_detr_with_a_timm_backbone_loads_with_the_pinned_timm(model_directories, tmp_path):
    load_targets([model_directories["2D detector"]])
    config = transformers.DetrConfig.from_pretrained(model_directories["2D detector"])
    config.backbone_config = transformers.TimmBackboneConfig(backbone="resnet10t", out_indices=[1])
    transformers.DetrForObjectDetection(config).save_pretrained(
        shutil.copytree(model_directories["2D detector"], tmp_path / "detr")
    )
    assert load_targets([str(tmp_path / "detr")])[0].read(to_tensor(IMAGE)).shape == (5,)
