import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import concatenate_splats
from nerfstudio_protect.watermark.carriers import read_carriers
from nerfstudio_protect.watermark.keys import create_key
from nerfstudio_protect.watermark.learned import calibration, image_codec, training
from nerfstudio_protect.watermark.learned.design import MESSAGE_LENGTHS, load_design
from nerfstudio_protect.watermark.learned.keying import unwhiten_message, whiten_payload
from nerfstudio_protect.watermark.learned.patches import compute_carriers, to_patch_tensors
from nerfstudio_protect.watermark.learned.scheme import LearnedScheme
from nerfstudio_protect.watermark.learned.weights import DEFAULT_WEIGHTS_PATH, Networks, load_networks
from tests.watermark.scenes import KEY, OTHER_KEY, generate_splats, take_part

CPU = torch.device("cpu")
TINY_PRESET = "waves = 32\nwidth = 16\nlayers = 1\npatch = 256\nbatch = 1\nsteps = 6\npicture_size = 32\n"


@pytest.fixture(scope="module")
def scheme():
    return LearnedScheme()


@pytest.fixture(scope="module")
def marked(scheme):
    return scheme.mark_splats(generate_splats(16_000), KEY, 0x1042).splats


def find_payloads(scheme, splats, key=KEY):
    return [match.payload for match in scheme.find_marks(splats, {key: [0x1042]})]


def write_logo(path):
    image = Image.new("RGBA", (90, 90))
    ImageDraw.Draw(image).polygon([(10, 80), (45, 10), (80, 80)], fill="navy")
    image.save(path)
    return image_codec.load_message_image(Path(path))


def test_torch_carriers_match_numpy_carriers():
    splats = generate_splats(500)
    np.testing.assert_allclose(compute_carriers(to_patch_tensors(splats, CPU)).T, read_carriers(splats), atol=1e-5)


@given(st.sampled_from(MESSAGE_LENGTHS), st.integers(0, 2**32 - 1))
def test_whitening_is_invertible(bits, raw_payload):
    assert unwhiten_message(KEY, whiten_payload(KEY, raw_payload % 2**bits, bits)) == raw_payload % 2**bits


def test_adjacent_payloads_and_other_keys_get_independent_bits():
    for key, xor_mask in ((KEY, 1), (OTHER_KEY, 0)):
        equal_fractions = [
            (whiten_payload(KEY, n, 16) == whiten_payload(key, n ^ xor_mask, 16)).float().mean()
            for n in range(0, 100, 2)
        ]
        assert 0.4 < np.mean(equal_fractions) < 0.6


def test_distorted_patch_is_decoded(scheme, marked):
    rng = np.random.default_rng(0)
    suspect = attacks.split_gaussians(attacks.add_noise(take_part(marked, 8192), 0.015, rng), 0.3, rng)
    assert find_payloads(scheme, attacks.apply_random_transform(attacks.drop_gaussians(suspect, 0.3, rng), rng)) == [
        0x1042
    ]


def test_marked_part_is_segmented_in_a_host_scene(scheme, marked):
    host = generate_splats(40_000, seed=1)
    (match,) = scheme.find_marks(
        concatenate_splats([marked, replace(host, means=host.means + np.array([2, 0, 0]))]), {KEY: []}
    )
    assert (match.payload, match.log10_p) == (0x1042, 0)
    assert np.sum(match.rows < len(marked)) > 0.9 * len(np.union1d(match.rows, range(len(marked))))


@pytest.mark.cuda
def test_cuda_search_matches_the_cpu(scheme, marked):
    cpu_scheme = LearnedScheme()
    cpu_scheme.networks.cpu()
    (actual,), (expected,) = (instance.find_marks(marked, {KEY: []}) for instance in (scheme, cpu_scheme))
    assert scheme.networks.device.type == "cuda"
    assert actual.payload == expected.payload == 0x1042
    assert len(np.setxor1d(actual.rows, expected.rows)) < 0.01 * len(marked)


def test_unmarked_scene_and_wrong_key_give_no_match(scheme, marked):
    assert find_payloads(scheme, generate_splats(16_000)) == find_payloads(scheme, marked, OTHER_KEY) == []
    statistics = calibration.iter_unmarked_min_logits(
        scheme.networks, [generate_splats(9000)], 60, np.random.default_rng(1)
    )
    assert max(statistics) < scheme.networks.calibration.threshold


def test_discs_and_non_finite_rows_are_supported(scheme):
    splats = generate_splats(3000)
    splats.means[0], splats.opacity_logits[1:9] = np.nan, np.inf
    marked = scheme.mark_splats(replace(splats, log_scales=splats.log_scales[:, :2]), KEY, 0x1042).splats
    assert (marked.log_scales.shape, int(marked.get_finite_mask().sum())) == ((3000, 2), 2999)
    assert find_payloads(scheme, marked) == [0x1042]


def test_commands_report_weak_evidence(key_workspace, run_cli):
    options = ("--key", "studio.key", "--scheme", "learned")
    assert run_cli("embed", "scene.ply", "-o", "sold.spz", *options, "--payload", "BEEF")[0] == 0
    assert "16 bits are weak evidence" in run_cli("verify", "sold.spz", *options, "--report", "r.html")[1]
    assert "weak evidence" in Path("r.html").read_text()
    result = json.loads(run_cli("verify", "sold.spz", *options, "--json")[1])
    assert (result["matches"][0]["payload"], result["bit_accuracy"]) == ("beef", 1)
    assert result["matches"][0]["log10_p"] == pytest.approx(-4.82)
    assert (
        run_cli("verify", "sold.spz", *options, "--payload", "beee")[0]
        == run_cli("verify", "scene.ply", *options)[0]
        == 1
    )
    assert "already contains" in run_cli("embed", "sold.spz", "-o", "again.ply", *options, "--message", "other")[2]


def test_image_is_decoded_from_a_part_only_with_its_key(key_workspace, run_cli):
    expected_image = write_logo("logo.png")
    write_splats(generate_splats(12_000), "scene.ply")
    create_key(Path("other.key"))
    assert run_cli("embed", "scene.ply", "-o", "sold.ply", "--key", "studio.key", "--image", "logo.png")[0] == 0
    write_splats(take_part(read_splats("sold.ply"), 8192), "part.ply")
    for file, key in (("scene.ply", "studio.key"), ("part.ply", "other.key")):
        assert run_cli("verify", file, "--key", key, "--image-out", "out.png")[0] == 1
    assert not Path("out.png").exists()
    assert run_cli("verify", "part.ply", "--key", "studio.key", "--image-out", "out.png")[0] == 0
    assert np.corrcoef(np.ravel(Image.open("out.png")), expected_image.ravel())[0, 1] > 0.85


def test_image_code_is_not_decoded_with_another_key(tmp_path):
    code = image_codec.encode_image(write_logo(tmp_path / "logo.png"), KEY)
    assert image_codec.decode_image(code, OTHER_KEY) is None
    assert image_codec.decode_image(0.01 * code, KEY) is not None


def test_presets_have_the_documented_sizes():
    with torch.device("meta"):
        assert sum(tensor.numel() for tensor in Networks(load_design("paper")).parameters()) == pytest.approx(
            51e6, 0.05
        )
    assert load_networks().design == load_design("compact")
    assert DEFAULT_WEIGHTS_PATH.stat().st_size < 10e6


def test_invalid_weights_and_images_raise(key_workspace):
    with pytest.raises(ProtectError, match="does not contain networks"):
        LearnedScheme("scene.ply")
    with pytest.raises(ProtectError, match="cannot read"):
        LearnedScheme(image="scene.ply")


def test_interrupted_training_resumes_to_the_same_weights(key_workspace, run_cli, monkeypatch):
    Path("tiny.toml").write_text(TINY_PRESET)
    for module, name, value in (
        (training, "MESSAGE_COUNT", 32),
        (training, "STEPS_PER_CHECKPOINT", 2),
        (calibration, "CALIBRATION_PATCH_COUNT", 4),
    ):
        monkeypatch.setattr(module, name, value)
    options = ("learn", "scene.ply", "--preset", "tiny.toml", "--bits", "8", "-o")
    assert run_cli(*options, "uninterrupted.safetensors")[0] == 0

    compute_losses, calls = training.compute_losses, []

    def interrupt_fourth_call(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return compute_losses(*arguments)

    monkeypatch.setattr(training, "compute_losses", interrupt_fourth_call)
    assert [run_cli(*options, "resumed.safetensors")[0] for _ in range(2)] == [130, 0]
    assert len(calls) == 8
    uninterrupted_networks, resumed_networks = (
        load_networks(Path(f"{name}.safetensors")) for name in ("uninterrupted", "resumed")
    )
    assert uninterrupted_networks.design.bits == 8
    torch.testing.assert_close(resumed_networks.state_dict(), uninterrupted_networks.state_dict(), atol=1e-4, rtol=0)
