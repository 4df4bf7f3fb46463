"""The fast hash encodings against nerfstudio's implementation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nerfstudio.field_components.encodings import HashEncoding

from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings, encode_vectorized


def encode_with_kernel(encoding, points):
    accelerate_hash_encodings(encoding)
    return encoding(points)


def encode_with_gather(encoding, points):
    return encode_vectorized(encoding, points.view(-1, 3)).view(*points.shape[:-1], -1)


@pytest.mark.parametrize("encode", [encode_with_kernel, encode_with_gather])
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(1, 4), st.integers(4, 12))
def test_outputs_and_gradients_match_nerfstudio(encode, seed, level_count, feature_count, log2_size):
    torch.manual_seed(seed)
    encoding = HashEncoding(level_count, 4, 2048, log2_size, feature_count, hash_init_scale=1, implementation="torch")
    points = torch.cat([torch.rand(40, 3) * 1.2 - 0.1, torch.zeros(1, 3), torch.full((1, 3), 0.25)]).view(6, 7, 3)
    expected = encoding(points.requires_grad_())
    output_gradient = torch.randn_like(expected)
    table_gradient, point_gradient = torch.autograd.grad(expected, [encoding.hash_table, points], output_gradient)

    assert torch.equal(encode(encoding, points), expected)
    (actual,) = torch.autograd.grad(encode(encoding, points), encoding.hash_table, output_gradient)
    torch.testing.assert_close(actual, table_gradient)
    (actual,) = torch.autograd.grad(encode(encoding.requires_grad_(False), points), points, output_gradient)
    torch.testing.assert_close(actual, point_gradient, atol=5e-3, rtol=1e-5)  # Gradients reach 1e4.
