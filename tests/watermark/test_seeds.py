import hashlib
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.watermark.seeds import derive_seeds, parse_seed
from tests.watermark.scenes import KEY, OTHER_KEY, PAYLOAD

SEED = derive_seeds(KEY, [PAYLOAD])
INDICES = np.arange(4096)


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**40), st.binary(max_size=32))
def test_bit_equals_the_scalar_definition(payload, index, context):
    seeds = derive_seeds(KEY, [0, payload])
    prefix = b"nerfstudio-protect format 2" + KEY.public_key + seeds.lattice_offsets.tobytes()
    cipher = Cipher(algorithms.AES(hashlib.sha256(prefix + b"test\0" + context).digest()), modes.ECB())
    block = int.from_bytes(seeds.to_bytes(1), "little") ^ index // 128
    output = int.from_bytes(cipher.encryptor().update(block.to_bytes(16, "little")), "little") ^ block
    assert seeds.derive_bits("test", np.array([7, index]), context)[1, 1] == output >> index % 128 & 1


def test_disclosed_values_reproduce_the_bits_and_the_commitment():
    parsed_seed = parse_seed(SEED.to_bytes(), SEED.public_key, SEED.lattice_offsets.tolist())
    np.testing.assert_array_equal(parsed_seed.derive_bits("test", INDICES), SEED.derive_bits("test", INDICES))
    assert parsed_seed.compute_commitment() == SEED.compute_commitment()


@pytest.mark.parametrize(
    "other_seed",
    [
        derive_seeds(KEY, [PAYLOAD ^ 1]),
        derive_seeds(OTHER_KEY, [PAYLOAD]),
        replace(SEED, public_key=OTHER_KEY.public_key),
        replace(SEED, lattice_offsets=np.nextafter(SEED.lattice_offsets, np.float32(2))),
    ],
    ids=["payload", "key", "public key", "offsets"],
)
def test_any_change_produces_uncorrelated_bits_and_another_commitment(other_seed):
    assert np.mean(other_seed.derive_bits("test", INDICES) == SEED.derive_bits("test", INDICES)) == pytest.approx(
        0.5, abs=0.04
    )
    assert other_seed.compute_commitment() != SEED.compute_commitment()


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ((bytes(15), bytes(32), [0] * 6), "seed"),
        ((bytes(16), bytes(33), [0] * 6), "public_key"),
        ((bytes(16), bytes(32), [0] * 5), "lattice_offsets"),
        ((bytes(16), bytes(32), [float("nan")] * 6), "lattice_offsets"),
        ((bytes(16), bytes(32), [1e30] * 6), "lattice_offsets"),
    ],
)
def test_parse_seed_names_the_invalid_parameter(arguments, parameter):
    with pytest.raises(InvalidArgumentError, match=f"^{parameter} must"):
        parse_seed(*arguments)
