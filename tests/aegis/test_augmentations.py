"""Training augmentations against the image operations that they simulate."""

import io

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nerfstudio_protect.aegis.augmentations import (
    apply_blur,
    apply_guided_filter,
    apply_random_augmentation,
    simulate_jpeg,
)
from nerfstudio_protect.utils.metrics import compute_psnr


def generate_image(noise_sigma):
    """Return a uint8 image of colored squares with gray Gaussian noise."""
    rng = np.random.default_rng(0)
    squares = rng.uniform(40, 215, (3, 4, 3)).repeat(19, axis=0).repeat(19, axis=1)
    return (squares + rng.normal(0, noise_sigma, (57, 76, 1))).round().clip(0, 255).astype(np.uint8)


def apply_to_image(function, image, argument):
    return function(torch.from_numpy(image).permute(2, 0, 1)[None] / 255, argument)[0].permute(1, 2, 0)


@pytest.mark.parametrize("quality", [40, 80])
def test_simulated_jpeg_matches_libjpeg(quality):
    image, file = generate_image(noise_sigma=8), io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    expected = np.asarray(Image.open(file))
    assert compute_psnr(apply_to_image(simulate_jpeg, image, quality), expected) > compute_psnr(image, expected) + 12


def test_guided_filter_approximates_non_local_means_better_than_a_blur():
    image = generate_image(noise_sigma=6)
    expected = cv2.fastNlMeansDenoisingColored(image, None, 10, 10)
    psnr = compute_psnr(apply_to_image(apply_guided_filter, image, 16 / 255), expected)
    assert psnr > compute_psnr(image, expected) + 3
    assert psnr > compute_psnr(apply_to_image(apply_blur, image, 1.0), expected) + 1


@given(st.integers(0, 2**31), st.integers(1, 3), st.integers(2, 70), st.integers(2, 70))
def test_random_augmentation_accepts_any_size_and_propagates_gradients(seed, batch_size, height, width):
    torch.manual_seed(seed)
    images = torch.rand(batch_size, height, width, 3, requires_grad=True)
    augmented_images = apply_random_augmentation(images)
    assert augmented_images.shape == (batch_size, min(height, width), min(height, width), 3)
    assert (torch.autograd.grad(augmented_images.sum(), images)[0].abs().sum(dim=(1, 2, 3)) > 0).all()
