import sqlite3
from contextlib import closing

import pytest

from nerfstudio_protect.errors import OutputExistsError
from nerfstudio_protect.utils.atomic_write import atomic_write
from nerfstudio_protect.watermark.keys import create_key


def write_text(path, text, *inputs, **options):
    with atomic_write(path, inputs, **options) as temp_path:
        temp_path.write_text(text)


@pytest.mark.parametrize("options", [{"overwrite": True}, {"is_previous_output": lambda _: True}])
def test_existing_file_is_replaced_only_on_request(tmp_path, options):
    path = tmp_path / "output.txt"
    write_text(path, "first")
    with pytest.raises(OutputExistsError, match="--overwrite"):
        write_text(path, "second", is_previous_output=lambda _: False)
    assert path.read_text() == "first"
    write_text(path, "third", **options)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("third", [path])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_key_is_never_replaced_under_any_name(tmp_path, encoding):
    path = tmp_path / "backup.html"
    path.write_text(create_key(tmp_path / "studio.key").path.read_text(), encoding)
    with pytest.raises(OutputExistsError, match="key or a ledger"):
        write_text(path, "report", overwrite=True)


def test_ledger_is_never_replaced(tmp_path):
    with closing(sqlite3.connect(tmp_path / "records")) as database:
        database.execute("CREATE TABLE copies (id)")
    with pytest.raises(OutputExistsError, match="key or a ledger"):
        write_text(tmp_path / "records", "report", overwrite=True)


def test_input_is_never_replaced_through_a_symlink(tmp_path):
    write_text(tmp_path / "input.txt", "input")
    (tmp_path / "link.txt").symlink_to("input.txt")
    with pytest.raises(OutputExistsError, match="is an input"):
        write_text(tmp_path / "input.txt", "output", tmp_path / "link.txt", overwrite=True)


def test_file_created_during_the_write_is_kept(tmp_path):
    path = tmp_path / "output.txt"
    with pytest.raises(OutputExistsError), atomic_write(path) as temp_path:
        temp_path.write_text("ours")
        path.write_text("concurrent")
    assert path.read_text() == "concurrent"


def test_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "output.txt") as temp_path:
        temp_path.write_text("partial")
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


def test_directory_is_replaced_unless_it_contains_a_key(tmp_path):
    directory = tmp_path / "release"
    for name in ("first", "second"):
        with atomic_write(directory, overwrite=True) as temp_path:
            (temp_path / name).mkdir(parents=True)
    assert [path.name for path in directory.iterdir()] == ["second"]
    create_key(directory / "second/studio.key")
    with pytest.raises(OutputExistsError, match="contains"), atomic_write(directory, overwrite=True):
        pytest.fail("the block must not run")
