import json
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.errors import InvalidArgumentError, KeyFileError, OutputExistsError
from nerfstudio_protect.watermark.keys import create_key, load_key, load_keys, parse_payload
from tests.watermark.scenes import KEY, OTHER_KEY


@pytest.fixture
def key(tmp_path):
    return create_key(str(tmp_path / "studio.key"))


def test_key_file_is_private_and_never_overwritten(key):
    assert stat.S_IMODE(key.path.stat().st_mode) == 0o600
    with pytest.raises(OutputExistsError, match="never replaced"):
        create_key(key.path)
    assert load_key(str(key.path)) == key
    assert "secret" not in repr(key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_file_loads_in_windows_encodings(key, encoding):
    key.path.write_text(key.path.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert load_key(key.path) == key


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"secret": "ab" * 32}, "corrupt"),
        ({"version": 2}, "newer"),
        ({"version": float("inf")}, "not a key"),
        ({"secret": 5}, "not a key"),
        ({"format": 0}, "not a key"),
    ],
)
def test_modified_key_file_is_rejected_without_its_secret(key, fields, expected_error):
    key.path.write_text(json.dumps(json.loads(key.path.read_text()) | fields))
    with pytest.raises(KeyFileError, match=expected_error) as error:
        load_key(key.path)
    assert key.secret.hex() not in str(error.value)


@given(st.binary(max_size=200))
def test_arbitrary_bytes_are_rejected(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("key") / "key"
    path.write_bytes(data)
    with pytest.raises(KeyFileError, match="not a key"):
        load_key(path)


def test_key_ring_follows_symbolic_links_and_loads_each_file_once(key, tmp_path_factory):
    ring_directory = tmp_path_factory.mktemp("ring")
    hidden_key = create_key(ring_directory / ".hidden.KEY")
    (ring_directory / "._studio.key").write_bytes(b"\0\5\26\7")
    (ring_directory / "directory").symlink_to(key.path.parent)
    (ring_directory / "link.key").symlink_to(key.path)
    (ring_directory / "loop").symlink_to(ring_directory)
    assert [loaded_key.secret for loaded_key in load_keys([str(ring_directory)])] == [hidden_key.secret, key.secret]


@pytest.mark.parametrize(
    "create_entry", [Path.touch, lambda path: path.symlink_to("missing")], ids=["empty", "dangling"]
)
def test_key_ring_reports_an_unreadable_key(key, create_entry):
    create_entry(key.path.with_name("other.key"))
    with pytest.raises(KeyFileError, match=r"other\.key"):
        load_keys([key.path.parent])


def test_empty_key_ring_is_rejected(tmp_path):
    with pytest.raises(KeyFileError, match="contains no"):
        load_keys([tmp_path])


def test_payload_ignores_whitespace_and_normalization_but_not_case():
    assert KEY.derive_payload("Café  Noir\n") == KEY.derive_payload(" Cafe\u0301\u00a0Noir")
    assert len({KEY.derive_payload("aB3"), KEY.derive_payload("Ab3"), OTHER_KEY.derive_payload("aB3")}) == 3


@given(st.integers(0, 2**64 - 1))
def test_parse_payload_accepts_hexadecimal(payload):
    assert parse_payload(f"{payload:016x}") == parse_payload(f" 0x{payload:016X}") == payload


@pytest.mark.parametrize("text", ["", "12", "g" * 16, "1" * 17, "-" + "1" * 15, "1111_11111111111"])
def test_parse_payload_rejects_other_text(text):
    with pytest.raises(InvalidArgumentError, match="16 hexadecimal"):
        parse_payload(text)
