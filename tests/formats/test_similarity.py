import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y

from nerfstudio_protect.splats.scene import FIELDS
from nerfstudio_protect.splats.similarity import Similarity
from tests.formats.scenes import assert_close, generate_scene


def compute_covariances(splats):
    axes = Rotation.from_quat(splats.quats, scalar_first=True).as_matrix() * np.exp(splats.log_scales)[:, None]
    return axes @ axes.mT


def evaluate_colors(splats, direction):
    """Evaluate `sh_rest` with SciPy's harmonics, which have the Condon-Shortley phase that 3DGS uses."""
    polar, azimuth = np.arccos(direction[2]), np.arctan2(direction[1], direction[0])
    basis = []
    for degree in range(1, splats.sh_degree + 1):
        for order in range(-degree, degree + 1):
            harmonic = sph_harm_y(degree, abs(order), polar, azimuth) * (2**0.5 if order else 1)
            basis.append(harmonic.imag if order < 0 else harmonic.real)
    return np.einsum("k,nkc->nc", basis, splats.sh_rest)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sign", [1, -1])
def test_transform_preserves_appearance_and_is_invertible(seed, sign):
    rng, splats = np.random.default_rng(seed), generate_scene(20, degree=4)
    orthogonal = sign * Rotation.from_quat(rng.normal(size=4)).as_matrix()
    matrix = np.block([[1.7 * orthogonal, rng.normal(size=(3, 1))], [0, 0, 0, 1]])
    similarity = Similarity.from_matrix(matrix)
    transformed_splats = similarity.transform_splats(splats)
    np.testing.assert_allclose(transformed_splats.means, splats.means @ matrix[:3, :3].T + matrix[:3, 3], atol=1e-6)
    expected_covariances = matrix[:3, :3] @ compute_covariances(splats) @ matrix[:3, :3].T
    np.testing.assert_allclose(compute_covariances(transformed_splats), expected_covariances, atol=1e-7)
    direction = orthogonal[0]
    expected_colors = evaluate_colors(splats, direction * 0.6 + orthogonal[1] * 0.8)
    np.testing.assert_allclose(evaluate_colors(transformed_splats, np.array([0.6, 0.8, 0])), expected_colors, atol=1e-5)
    assert_close(similarity.invert().transform_splats(transformed_splats), splats, dict.fromkeys(FIELDS, 1e-5))


def test_distant_translation_produces_float64_means():
    splats = generate_scene(20)
    means = Similarity(np.eye(3), translation=np.full(3, 5e6)).transform_splats(splats).means
    np.testing.assert_allclose(means - 5e6, splats.means, atol=1e-8)
