"""The target interface, and timm and open_clip models. Only resnet18 is downloaded."""

import json

import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.data import create_transform
from torchvision import transforms

from nerfstudio_protect.aegis.targets import Classifier, FittedTarget, Preprocessing, Target, compute_unit_gradient
from nerfstudio_protect.aegis.zoo import check_label, load_targets
from nerfstudio_protect.errors import InvalidArgumentError, ModelLoadError
from tests.aegis.helpers import TOY, toy_target
from tests.aegis.models.tiny_models import generate_image, to_tensor

IDENTITY_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.mark.parametrize("shape", [(224, 224), (360, 640), (500, 130), (40, 60)])
def test_preprocessing_matches_timm(shape):
    image = generate_image(*shape)
    expected = create_transform(224, interpolation="bicubic", crop_pct=0.9)(image)
    assert (Preprocessing(crop_fraction=0.9)(to_tensor(image))[0] - expected).abs().mean() < 0.01


def test_border_mode_pads_with_the_mean():
    output = Preprocessing((8, 8), crop_mode="border", mean=(0.5,) * 3, std=(1,) * 3)(torch.ones(10, 20, 3))
    assert output[0, 0, :, 3].tolist() == pytest.approx([0, 0, 0.5, 0.5, 0.5, 0.5, 0, 0])


def save_timm_model(directory, pretrained_config=None, skipped_count=0):
    state = timm.create_model("mobilenetv3_small_050", num_classes=3).state_dict()
    config = {"architecture": "mobilenetv3_small_050", "num_classes": 3, "label_names": ["a", "b", "c"]}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained_config or {}}))
    save_file(dict(list(state.items())[skipped_count:]), directory / "model.safetensors")
    return state


def test_timm_directory_is_loaded_strictly(tmp_path):
    state = save_timm_model(tmp_path / "complete")
    (target,) = load_targets([str(tmp_path / "complete")], "b")
    assert torch.equal(target.network.classifier.weight, state["classifier.weight"])
    save_timm_model(tmp_path / "partial", skipped_count=1)
    with pytest.raises(ModelLoadError, match="do not match"):
        load_targets([str(tmp_path / "partial")])


def test_squash_mode_of_a_timm_config_keeps_the_whole_width(tmp_path):
    config = {"input_size": [3, 64, 64], "crop_pct": 0.8, "crop_mode": "squash", "interpolation": "bicubic"}
    save_timm_model(tmp_path / "model", config | IDENTITY_NORMALIZATION)
    image = generate_image(90, 240)
    resized_image = transforms.Resize((80, 80), transforms.InterpolationMode.BICUBIC)(image)
    expected = to_tensor(transforms.CenterCrop(64)(resized_image)).permute(2, 0, 1)
    (target,) = load_targets([str(tmp_path / "model")])
    assert (target.preprocess(to_tensor(image))[0] - expected).abs().mean() < 0.005


def test_timm_name_loads_pretrained_weights_with_gradients():
    (target,) = load_targets(["resnet18", "resnet18"], "Chainlink Fence")
    rows, columns = torch.meshgrid(torch.arange(224), torch.arange(224), indexing="ij")
    is_wire = ((rows + columns) % 40 < 4) | ((rows - columns) % 40 < 4)
    image = torch.where(is_wire[..., None], 0.8, torch.tensor([0.2, 0.4, 0.2])).requires_grad_()
    clean = target.read(image).detach()
    target.fit_ground_truth([clean], "Chainlink Fence")
    assert target.is_top_k_correct(clean, clean, k=5)
    margin = target.margin(target.predict(image[None], low_precision=True)[0], clean)
    perturbed_image = image - 0.01 * torch.autograd.grad(margin, image)[0].sign()
    assert target.margin(target.read(perturbed_image), clean) < margin - 1


def test_unavailable_model_is_an_error():
    untrained_name = next(name for name in timm.list_models() if not timm.is_model_pretrained(name))
    causes = {
        untrained_name: "no weights",
        "no_such_network": "neither a model of timm",
        "clip:ViT-B-32": "not an open_clip model",
        "clip:ViT-S-32-alt/unknown": "cannot load the open_clip model",
        "no.such.module:f": "cannot import",
        "builtins:list": "must return a Target or a Detector, got list",
    }
    for name, cause in causes.items():
        with pytest.raises(ModelLoadError, match=cause):
            load_targets([TOY, name])


def test_open_clip_model_matches_its_own_transform_and_tokenizer(tmp_path):
    vision, text = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}, {"width": 16, "heads": 2, "layers": 1}
    (tmp_path / "tiny.json").write_text(json.dumps({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(tmp_path / "tiny.json")
    model, _, transform = open_clip.create_model_and_transforms("tiny")
    save_file(model.state_dict(), tmp_path / "tiny.safetensors")
    name, image = f"clip:tiny/{tmp_path / 'tiny.safetensors'}", generate_image(50, 80)
    (zero_shot,), (encoder,) = load_targets([name], "red wall"), load_targets([name])
    tokens = open_clip.get_tokenizer("tiny")([f"a photo of a {text}" for text in zero_shot.classes])
    embeddings, text_embeddings, scale = model.eval()(transform(image)[None], tokens)
    assert zero_shot.classes[0] == "red wall"
    torch.testing.assert_close(encoder.read(to_tensor(image)), embeddings[0], atol=0.01, rtol=0)
    torch.testing.assert_close(
        zero_shot.read(to_tensor(image)), scale * text_embeddings @ embeddings[0], atol=0.1, rtol=0
    )


def create_identity_classifier():
    return Classifier("identity", torch.nn.Identity(), lambda image: image, "abcdefgh")


def test_ground_truth_is_the_most_frequent_answer_unless_there_is_a_label():
    target, outputs = create_identity_classifier(), 5 * torch.eye(8)[[2, 2, 5]]
    target.fit_ground_truth(outputs, None)
    assert target.get_ground_truth() == "c"
    assert [target.is_exact_match(output, output) for output in outputs] == [True, True, False]
    assert target.margin(outputs[0], outputs[0]) > 0 > target.margin(5 * torch.eye(8)[7], outputs[0])
    target.fit_ground_truth(outputs, "5")
    assert target.get_ground_truth() == "f"
    target.fit_ground_truth(outputs, "unknown, F, c")
    assert target.get_ground_truth() == "c"
    assert all(target.is_exact_match(output, output) for output in outputs)


def test_synonym_counts_as_correct_only_if_the_label_is_likely():
    target, clean = create_identity_classifier(), torch.tensor([5.0, 4.8, 0, 0, 0, 0, 0, 0])
    target.fit_ground_truth([clean], "a")
    assert target.is_top_k_correct(torch.eye(8)[1], clean)
    assert not target.is_top_k_correct(torch.eye(8)[2], clean)
    target.fit_ground_truth([clean], "h")
    assert not target.is_top_k_correct(clean, clean)


def test_unknown_label_is_rejected_with_suggestions():
    with pytest.raises(InvalidArgumentError, match="toy has no class 'bal'; try 'ball'"):
        check_label([toy_target()], "bal")
    with pytest.raises(InvalidArgumentError, match="label must be a non-empty"):
        check_label([], " , ")


class BrightPixelTarget(Target):
    """A single-image subclass whose output size depends on the image."""

    def read(self, image):
        return image[image > 0.5]

    def margin(self, output, clean):
        return output.mean() - clean.mean() + 1


def create_single_image_classifier():
    return Classifier("mean", torch.nn.Identity(), lambda image: 9 * image.mean(dim=(0, 1))[None], "rgb")


@pytest.mark.parametrize("create_target", [BrightPixelTarget, create_single_image_classifier, toy_target])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batched_margins_equal_single_image_margins(create_target, device):
    torch.manual_seed(0)
    clean, images, indices = torch.rand(3, 20, 24, 3), torch.rand(2, 20, 24, 3), [2, 0]
    target = create_target()
    target.fit_ground_truth(target.predict(clean), None)
    expected = [
        target.margin(target.read(image), target.read(clean[index]))
        for image, index in zip(images, indices, strict=True)
    ]
    fitted_target = FittedTarget(create_target(), clean.to(device), None)
    margins = fitted_target.compute_margins(images.to(device), torch.tensor(indices, device=device))
    torch.testing.assert_close(
        margins.cpu(), torch.stack(expected), atol=0.4 * (create_target is toy_target) + 0.05, rtol=0
    )


def test_fitted_targets_do_not_share_a_ground_truth():
    target, images = toy_target(), torch.zeros(1, 16, 16, 3)
    ball, lamp = FittedTarget(target, images, "ball"), FittedTarget(target, images, "lamp")
    assert ball.compute_task_losses(images, torch.tensor([0])) < 1 < lamp.compute_task_losses(images, torch.tensor([0]))


def test_margin_without_a_gradient_is_an_error():
    with pytest.raises(InvalidArgumentError, match="toy has no gradient"):
        compute_unit_gradient(toy_target(), torch.zeros(()), torch.zeros(3, requires_grad=True))
