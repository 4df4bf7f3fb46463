"""The whitened difference between a suspect image and an aligned render of the original.

Every step here is a function of the two images. Any such function preserves the false-positive bound; these are
chosen to approximate the matched filter, by subtracting the predicted image and dividing by the noise power.
"""

import cv2
import numpy as np
from jaxtyping import Float

FloatImage = Float[np.ndarray, "height width channels"]
Plane = Float[np.ndarray, "height width"]
NoiseFloors = Float[np.ndarray, "bands 3"]
"""Minimum standard deviation of the noise in each pyramid band, finest first, for luma and the two chroma channels."""

VARIANCE_WINDOW = 9
REGRESSION_WINDOW = 21
MAX_REGRESSION_PIXEL_COUNT = 20_000
_RGB_TO_OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


def estimate_background(image: np.ndarray, alpha: Plane) -> np.ndarray:
    """Extrapolate the pixels of `image` at which `alpha` is about 0 over the other pixels, by push-pull filtering."""
    weights: np.ndarray = (alpha < 0.02).astype(np.float32)
    weights = weights if image.ndim == 2 else cv2.merge([weights] * image.shape[2])
    return _interpolate_missing(image * weights, weights)


def whiten_residual(suspect: FloatImage, rgba: FloatImage, noise_floors: NoiseFloors) -> FloatImage:
    """Return the gradient of the log-likelihood of `suspect` with respect to the premultiplied colors of `rgba`."""
    rgb, alpha = rgba[..., :3].clip(0, 1), np.ascontiguousarray(rgba[..., 3])
    background = (1 - alpha[..., None]) * estimate_background(suspect, alpha)
    gray = cv2.cvtColor(suspect, cv2.COLOR_RGB2GRAY)
    # Pixels that are clipped to black or white have neither noise nor signal.
    mask = ((alpha > 0.5) & (np.abs(gray - 0.5) < 0.499)).astype(np.float32)
    graded_rgb, color_matrix = _fit_color_grade(suspect - background, rgb, alpha, mask)
    prediction = (graded_rgb + background).clip(0, 1)
    residual = cv2.transform((suspect - prediction) * mask[..., None], _RGB_TO_OPPONENT)
    whitened_residual = _whiten_bands(residual, cv2.transform(prediction, _RGB_TO_OPPONENT), mask, noise_floors)
    return cv2.transform(whitened_residual, color_matrix @ _RGB_TO_OPPONENT.T) * mask[..., None] * (rgba[..., :3] < 1)


def _interpolate_missing(weighted_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    height, width = weights.shape[:2]
    if min(height, width) <= 2:
        return np.zeros_like(weighted_values) + (weighted_values.mean(axis=(0, 1)) + 5e-7) / (
            weights.mean(axis=(0, 1)) + 1e-6
        )
    coarse_estimate = cv2.pyrUp(
        _interpolate_missing(cv2.pyrDown(weighted_values), cv2.pyrDown(weights)), dstsize=(width, height)
    )
    return (weighted_values + 0.02 * coarse_estimate) / (weights + 0.02)


def _fit_color_grade(
    target: FloatImage, rgb: FloatImage, alpha: Plane, mask: Plane
) -> tuple[FloatImage, Float[np.ndarray, "3 3"]]:
    """Return the cubic function of `rgb` that best predicts `target`, and its linear part as input by output."""
    premultiplied_colors = np.ascontiguousarray(rgb.reshape(-1, 3).T)
    coverage = alpha.reshape(1, -1)
    colors = (premultiplied_colors / np.maximum(coverage, 1e-3)).clip(max=1)
    products = premultiplied_colors * colors
    cross_products = premultiplied_colors * colors[[1, 2, 0]]
    basis = np.concatenate(
        [premultiplied_colors, coverage, np.ones_like(coverage), products, cross_products, products * colors]
    )
    rows = np.flatnonzero(mask)
    rows = rows[:: len(rows) // MAX_REGRESSION_PIXEL_COUNT + 1]
    inputs, outputs = basis[:, rows].astype(np.float64), target.reshape(-1, 3)[rows]
    weights = np.ones(len(rows))
    for _ in range(4):
        coefficients = _solve_ridge(inputs, outputs, weights, 1e-7)
        squared_errors = np.square(inputs.T @ coefficients - outputs).sum(axis=1)
        weights = 1 / (1 + squared_errors / (2 * np.median(squared_errors) + 1e-6)) if len(rows) else weights
    # A gray scene does not determine how chroma is mapped, so the linear part is regularized toward the identity.
    color_matrix = np.eye(3) + _solve_ridge(inputs[:4], outputs - inputs[:3].T, weights, 3e-4)[:3]
    return (basis.T @ coefficients.astype(np.float32)).reshape(rgb.shape), color_matrix.astype(np.float32)


def _solve_ridge(inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    weighted_values = inputs * weights
    return np.linalg.solve(
        weighted_values @ inputs.T + penalty * (weights.sum() + 1) * np.eye(len(inputs)), weighted_values @ outputs
    )


def _whiten_bands(residual: FloatImage, prediction: FloatImage, mask: Plane, noise_floors: NoiseFloors) -> FloatImage:
    """Divide each band of the Laplacian pyramid of `residual` by its local noise power."""
    if not len(noise_floors) or min(mask.shape) < 4:
        return np.zeros_like(residual)
    size = mask.shape[::-1]
    low_residual, low_prediction = cv2.pyrDown(residual), cv2.pyrDown(prediction)
    band = residual - cv2.pyrUp(low_residual, dstsize=size)
    predicted_band = prediction - cv2.pyrUp(low_prediction, dstsize=size)
    variance_floor = np.square(noise_floors[0], dtype=np.float32)
    coverage = _blur_image(mask, VARIANCE_WINDOW)[..., None] + 1e-3
    # Blur, local contrast and subpixel shifts add multiples of the predicted band and of its derivatives.
    weights = 1 / (_blur_image(band * band, VARIANCE_WINDOW) / coverage + variance_floor)
    for regressor in (predicted_band, *(cv2.Sobel(predicted_band, -1, dx, 1 - dx, ksize=1) for dx in (0, 1))):
        weighted_values = regressor * weights * mask[..., None]
        band -= (
            regressor
            * _blur_image(weighted_values * band, REGRESSION_WINDOW)
            / (_blur_image(weighted_values * regressor, REGRESSION_WINDOW) + 1)
        )
    whitened_residual = band / (_blur_image(band * band, VARIANCE_WINDOW) / coverage + variance_floor)
    coarser_bands = _whiten_bands(low_residual, low_prediction, cv2.pyrDown(mask), noise_floors[1:])
    # The next band has a quarter of the bandwidth, so the same variance is four times the power density.
    return whitened_residual + cv2.pyrUp(coarser_bands / 4, dstsize=size)


def _blur_image(image: np.ndarray, window: int) -> np.ndarray:
    return cv2.blur(image, (window, window))
