"""Faster implementations of nerfstudio's torch hash encoding, with bit-identical outputs.

The encoding dominates the render time of a model without tinycudann. On a CPU it runs as a numba kernel. Elsewhere it
runs as one gather of all eight cell corners; nerfstudio's version synchronizes with the host 17 times per call.
"""

import functools
from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Float
from nerfstudio.field_components.encodings import HashEncoding
from torch import Tensor, nn

from nerfstudio_protect.utils.jit import jit_kernel

MAX_LOOKUPS_PER_CHUNK = 2**22
"""Points times levels in one gather, which needs about 200 bytes for each."""

_PRIME_Y, _PRIME_Z = 2654435761, 805459861
_FLOAT32_ONE = np.float32(1)


def accelerate_hash_encodings(module: nn.Module) -> None:
    """Replace the torch implementation of every hash encoding in `module`. tinycudann encodings are unaffected."""
    for encoding in module.modules():
        if type(encoding) is HashEncoding and encoding.tcnn_encoding is None:
            vars(encoding)["pytorch_fwd"] = functools.partial(_encode_positions, encoding)


def encode_vectorized(encoding: HashEncoding, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n levels features"]:
    """Evaluate `encoding` with torch operations that run on any device without host synchronization."""
    scalings, primes, level_offsets = _upload_constants(
        tuple(encoding.scalings.tolist()), encoding.hash_table_size, points.device
    )
    scaled_points = points.T[..., None] * scalings
    floor = scaled_points.floor()
    # int32 products overflow, which leaves the low bits that form the index unchanged.
    x, y, z = (torch.stack([floor, scaled_points.ceil()], dim=1).int() * primes) & (encoding.hash_table_size - 1)
    indices = (x ^ level_offsets)[:, None, None] ^ (y[:, None] ^ z)
    features = encoding.hash_table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    for weight in (scaled_points - floor)[..., None]:
        low, high = features.unbind()
        features = high * weight + low * (1 - weight)
    return features


@functools.lru_cache(maxsize=32)
def _upload_constants(scalings: tuple[float, ...], table_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the per-level scales, the per-axis primes and the per-level table offsets on `device`."""
    primes = torch.tensor([1, _PRIME_Y, _PRIME_Z]).int().view(3, 1, 1, 1)
    level_offsets = torch.arange(len(scalings), dtype=torch.int32) * table_size
    return tuple(constant.to(device, non_blocking=True) for constant in (torch.tensor(scalings), primes, level_offsets))


def _encode_positions(encoding: HashEncoding, points: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch features"]:
    flat_points = points.reshape(-1, 3)
    if points.is_cpu and points.dtype == torch.float32:
        features = _CpuLookup.apply(encoding.hash_table, flat_points.contiguous(), encoding)
    else:
        chunks = flat_points.split(MAX_LOOKUPS_PER_CHUNK // encoding.num_levels)
        features = torch.cat([encode_vectorized(encoding, chunk) for chunk in chunks])
    return features.reshape(*points.shape[:-1], encoding.get_out_dim())


class _CpuLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, points: Tensor, encoding: HashEncoding) -> Tensor:
        ctx.save_for_backward(points)
        ctx.encoding = encoding
        features = torch.empty(len(points), encoding.num_levels, table.shape[1])
        _gather_features(*_to_numpy(table, points, encoding.scalings.float(), features))
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (points,), encoding = ctx.saved_tensors, ctx.encoding
        if ctx.needs_input_grad[0]:  # Training, in which no parameter depends on the points' gradient.
            table_gradient = torch.zeros_like(encoding.hash_table)
            _scatter_gradients(*_to_numpy(table_gradient, points, encoding.scalings.float(), gradient.contiguous()))
            return table_gradient, None, None
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            features = HashEncoding.pytorch_fwd(encoding, points)
        return None, torch.autograd.grad(features, points, gradient.flatten(1))[0], None


def _to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


@numba.njit(inline="always")
def _hash_axis(coordinate: np.float32, prime: int) -> tuple[int, int, np.float32]:
    """Return the hashes of the floor and the ceiling of `coordinate`, and its fractional part."""
    low = np.floor(coordinate)
    return np.int64(low) * prime, np.int64(np.ceil(coordinate)) * prime, coordinate - low  # type: ignore[return-value]


@numba.njit(inline="always")
def _lerp(high: np.float32, low: np.float32, weight: np.float32) -> np.float32:
    return high * weight + low * (_FLOAT32_ONE - weight)


@jit_kernel
def _gather_features(table: np.ndarray, points: np.ndarray, scalings: np.ndarray, features: np.ndarray) -> None:
    level_size = len(table) // len(scalings)
    mask = level_size - 1
    for level in range(len(scalings)):
        rows, scale = table[level * level_size : (level + 1) * level_size], scalings[level]
        for i in range(len(points)):
            x0, x1, u = _hash_axis(points[i, 0] * scale, 1)
            y0, y1, v = _hash_axis(points[i, 1] * scale, _PRIME_Y)
            z0, z1, w = _hash_axis(points[i, 2] * scale, _PRIME_Z)
            a0, a1 = np.uint64((x0 ^ y1 ^ z1) & mask), np.uint64((x1 ^ y1 ^ z1) & mask)
            b0, b1 = np.uint64((x0 ^ y0 ^ z1) & mask), np.uint64((x1 ^ y0 ^ z1) & mask)
            c0, c1 = np.uint64((x0 ^ y1 ^ z0) & mask), np.uint64((x1 ^ y1 ^ z0) & mask)
            d0, d1 = np.uint64((x0 ^ y0 ^ z0) & mask), np.uint64((x1 ^ y0 ^ z0) & mask)
            for f in range(table.shape[1]):
                top = _lerp(_lerp(rows[a1, f], rows[a0, f], u), _lerp(rows[b1, f], rows[b0, f], u), v)
                bottom = _lerp(_lerp(rows[c1, f], rows[c0, f], u), _lerp(rows[d1, f], rows[d0, f], u), v)
                features[i, level, f] = _lerp(top, bottom, w)


@jit_kernel
def _scatter_gradients(table: np.ndarray, points: np.ndarray, scalings: np.ndarray, gradient: np.ndarray) -> None:
    level_size = len(table) // len(scalings)
    for level in range(len(scalings)):
        rows, scale = table[level * level_size : (level + 1) * level_size], scalings[level]
        for i in range(len(points)):
            x0, x1, u = _hash_axis(points[i, 0] * scale, 1)
            y0, y1, v = _hash_axis(points[i, 1] * scale, _PRIME_Y)
            z0, z1, w = _hash_axis(points[i, 2] * scale, _PRIME_Z)
            for corner in range(4):
                yz = (y1 if corner & 1 else y0) ^ (z1 if corner & 2 else z0)
                weight = (v if corner & 1 else _FLOAT32_ONE - v) * (w if corner & 2 else _FLOAT32_ONE - w)
                low, high = np.uint64((x0 ^ yz) & (level_size - 1)), np.uint64((x1 ^ yz) & (level_size - 1))
                for f in range(table.shape[1]):
                    rows[low, f] += gradient[i, level, f] * weight * (_FLOAT32_ONE - u)
                    rows[high, f] += gradient[i, level, f] * weight * u
