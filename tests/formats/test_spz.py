import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
import zstandard

from nerfstudio_protect.splats.formats import read_splats, write_splats
from tests.formats.scenes import (
    TOLERANCES,
    assert_close,
    assert_equal,
    assert_unreadable,
    generate_scene,
    perturb_carriers,
    write_and_read,
)
from tests.formats.writers import (
    encode_spz_gaussian,
    pack_spz_header,
)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_gzip_versions_are_decoded_and_keep_their_version(version, tmp_path):
    path, output = tmp_path / "a.spz", tmp_path / "b.spz"
    path.write_bytes(encode_spz_gaussian(version))
    splats = read_splats(path)
    assert splats.means.tolist() == [[1, 2, -3]]
    assert splats.log_scales.tolist() == [[0, -1, -2]]
    assert splats.sh_rest[0, :, 0].tolist() == [0.5, 0.5, 0.5]
    assert splats.antialiased
    np.testing.assert_allclose(splats.quats, [[0.866, 0, 0.5, 0]], atol=5e-3)
    np.testing.assert_allclose(splats.opacities, [0.2], atol=1e-6)
    np.testing.assert_allclose(splats.sh_dc, [[-10 / 3, 10 / 3, 2]], atol=1e-5)

    assert_equal(write_and_read(perturb_carriers(splats), output), splats, ["means", "quats", "sh_rest"])
    assert gzip.decompress(output.read_bytes())[:16] == gzip.decompress(path.read_bytes())[:16]
    other_splats = replace(generate_scene(1), source=splats.source)
    assert_close(
        write_and_read(other_splats, output), other_splats, TOLERANCES[".spz"] | {"means": 5e-4, "quats": 0.03}
    )


def test_declared_coordinate_system_is_converted_and_extensions_are_preserved(tmp_path):
    path, extensions = tmp_path / "a.spz", struct.pack("<II3sIII", 0x12340001, 3, b"abc", 0xADBE0003, 4, 4)
    path.write_bytes(encode_spz_gaussian(3, extensions))
    splats = write_and_read(perturb_carriers(read_splats(path)), path)
    assert splats.means.tolist() == [[1, -2, 3]]
    assert splats.sh_rest[0, :, 0].tolist() == [-0.5, -0.5, 0.5]
    assert gzip.decompress(path.read_bytes()).endswith(extensions)
    path.write_bytes(encode_spz_gaussian(3, struct.pack("<III", 0xADBE0003, 4, 12)))
    assert read_splats(path).means.tolist() == [[1, 3, 2]]  # Right, front, up.
    path.write_bytes(encode_spz_gaussian(3, struct.pack("<III", 0xADBE0003, 4, 17)))
    assert_unreadable(path, "coordinate system 17")


def test_positions_beyond_2048_do_not_overflow(tmp_path):
    splats = write_and_read(generate_scene(), tmp_path / "a.spz")
    splats = replace(splats, means=np.vstack([np.float32([9000, -9000, 0]), splats.means[1:]]))
    np.testing.assert_allclose(write_and_read(splats, tmp_path / "b.spz").means, splats.means, atol=1e-3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pack_spz_header(3, 2**32 - 1), "more than the limit"),
        (pack_spz_header(3, 40_000_000, degree=3), "decodes to .* more than the limit"),
        (pack_spz_header(3, 40_000_000) + bytes(100), "truncated"),
        (pack_spz_header(3) + bytes(3 << 20), "exceeds"),
        (pack_spz_header(3, degree=5), "SH degree 5"),
        (pack_spz_header(3, flags=0x80) + bytes(22), "tree is truncated"),
        (pack_spz_header(9), "version 9"),
        (bytes(100), "not an spz"),
    ],
    ids=range(8),
)
def test_invalid_gzip_content_is_rejected(content, cause, tmp_path):
    (tmp_path / "a.spz").write_bytes(gzip.compress(content, 1))
    assert_unreadable(tmp_path / "a.spz", cause)


def test_zstd_stream_is_limited_to_its_declared_size(tmp_path):
    path, oversized_frame = tmp_path / "a.spz", zstandard.compress(bytes(1 << 24))
    write_splats(generate_scene(1, degree=0), path)
    data = path.read_bytes()
    path.write_bytes(data[:44] + struct.pack("<Q", len(oversized_frame)) + data[52:124] + oversized_frame)
    assert_unreadable(path, "exceeds")
    path.write_bytes(data[:52] + struct.pack("<Q", 1 << 40) + data[60:])
    assert_unreadable(path, "does not match")
