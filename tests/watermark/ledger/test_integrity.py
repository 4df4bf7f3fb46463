"""`ledger --check` and `ledger --timestamp`."""

import shutil
import socket
from pathlib import Path

import pytest

from nerfstudio_protect.errors import LedgerError
from nerfstudio_protect.watermark.ledger import Ledger, LedgerStatus
from nerfstudio_protect.watermark.ledger.database import COLUMNS
from nerfstudio_protect.watermark.ledger.integrity import check_ledger
from tests.watermark.ledger.helpers import FORMAT_1_BUYER, append_buyers, copy_format_1_key, create_record, execute_sql
from tests.watermark.timestamp_authority import run_timestamp_authority

CHECK_ARGUMENTS = ("ledger", "studio.key", "--check")
SWAP_2_AND_3_SQL = "UPDATE copies SET id = -id WHERE id IN (2, 3); UPDATE copies SET id = 5 + id WHERE id < 0"
DOWNGRADE_SQL = """
CREATE TABLE unsigned AS SELECT id, key, payload, message, issued, source, source_sha256, output, output_sha256
FROM copies;
DROP TABLE copies; DROP TABLE head; DROP TABLE timestamps; ALTER TABLE unsigned RENAME TO copies;
PRAGMA user_version = 1;
"""


@pytest.fixture
def ledger(key_workspace):
    return append_buyers(key_workspace, [1, 2, 3, 4])


@pytest.fixture
def authority(tmp_path):
    with run_timestamp_authority(tmp_path / "authority") as authority:
        yield authority


@pytest.mark.parametrize("value", ["'ab' || substr(ifnull({0}, ''), 3) || 'c'", "CAST(ifnull({0}, 'a') AS BLOB)"])
@pytest.mark.parametrize("column", COLUMNS.split(", ")[1:])
def test_edit_of_any_column_is_detected_and_names_no_buyer(column, value, ledger, run_cli):
    execute_sql(ledger.path, f"UPDATE copies SET {column} = {value.format(column)} WHERE id = 2")
    exit_status, stdout, _ = run_cli(*CHECK_ARGUMENTS)
    assert (exit_status, stdout.count("FAILED")) == (1, 1)
    assert "entry 2 " in stdout
    is_indexed = column in ("payload", "source_sha256", "layers", "scheme")
    assert (ledger.get_status(check_index=True) is LedgerStatus.MODIFIED) == is_indexed
    if column != "signature":  # The listing authenticates a row by the hash chain.
        exit_status, stdout, stderr = run_cli("ledger", "studio.key")
        assert (exit_status, stdout.count("\n"), "buyer 2" in stdout, "entry 2 " in stderr) == (1, 3, False, True)
        with pytest.raises(LedgerError, match="entry 2 "):
            ledger.entries()
    if column == "payload":
        assert ledger.find_entries(ledger.key.derive_payload("buyer 2")) == []
    else:
        with pytest.raises(LedgerError, match="entry 2 "):
            ledger.find_entries(ledger.key.derive_payload("buyer 2"))
    assert [entry.message for entry in ledger.find_entries(ledger.key.derive_payload("buyer 3"))] == ["buyer 3"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("DELETE FROM copies WHERE id = 1", "before entry 2 was removed"),
        ("DELETE FROM copies WHERE id = 3", "before entry 4 was removed"),
        ("DELETE FROM copies WHERE id = 4", "records 4 entries"),
        ("DELETE FROM copies", "records 4 entries"),
        ("DELETE FROM copies WHERE id = 4; DELETE FROM head", "head was modified or removed"),
        (
            "UPDATE head SET entry_count = 3, last_number = 3, last_hash = (SELECT previous FROM copies WHERE id = 4),"
            "signature = (SELECT signature FROM copies WHERE id = 3); DELETE FROM copies WHERE id = 4",
            "head was modified or removed",
        ),
        (SWAP_2_AND_3_SQL, "modified or moved"),
        (DOWNGRADE_SQL, "signatures of the ledger"),
        ("DROP TABLE copies", "signatures of the ledger"),
    ],
)
def test_removal_reordering_and_downgrade_are_detected(script, cause, ledger, run_cli):
    assert run_cli(*CHECK_ARGUMENTS)[0] == 0
    execute_sql(ledger.path, script)
    exit_status, stdout, _ = run_cli(*CHECK_ARGUMENTS)
    assert exit_status == 1
    assert cause in stdout


def test_moved_entry_names_no_buyer(ledger):
    execute_sql(ledger.path, SWAP_2_AND_3_SQL)
    with pytest.raises(LedgerError, match="moved"):
        ledger.find_entries(ledger.key.derive_payload("buyer 2"))


def test_appending_does_not_hide_an_edited_payload(key_workspace):
    ledger = append_buyers(copy_format_1_key(), [1])
    assert ledger.get_status(check_index=True) is LedgerStatus.OK
    execute_sql(ledger.path, "UPDATE copies SET payload = '0123456789abcdef' WHERE message = 'buyer 1'")
    assert append_buyers(ledger.key, [2]).get_status(check_index=True) is LedgerStatus.MODIFIED


def test_appending_does_not_hide_a_removal(ledger):
    execute_sql(ledger.path, "DELETE FROM copies WHERE id = 4")
    append_buyers(ledger.key, [5])
    assert "before entry 5 was removed" in check_ledger(ledger).problems[0]
    execute_sql(ledger.path, "DELETE FROM head")
    with pytest.raises(LedgerError, match="was modified"):
        append_buyers(ledger.key, [6])


@pytest.mark.parametrize("earlier_entry_count", [0, 4])
def test_rollback_is_detected_until_the_user_accepts_it(earlier_entry_count, ledger, run_cli):
    earlier_content = ledger.path.read_bytes() if earlier_entry_count else b""
    append_buyers(ledger.key, [5]).path.write_bytes(earlier_content)
    assert (ledger.get_status(), run_cli(*CHECK_ARGUMENTS)[0]) == (LedgerStatus.MODIFIED, 1)
    with pytest.raises(LedgerError, match="to accept an older backup"):
        append_buyers(ledger.key, [6])
    ledger.head_path.unlink()
    assert len(append_buyers(ledger.key, [6]).entries()) == earlier_entry_count + 1


def test_downgrade_under_a_new_key_is_detected_without_the_head_file(ledger, run_cli):
    execute_sql(ledger.path, DOWNGRADE_SQL)
    ledger.head_path.unlink()
    assert run_cli(*CHECK_ARGUMENTS)[0] == 1


def test_file_keeps_no_earlier_head_signature(ledger):
    with ledger.open_for_reading() as database:
        (signature,) = database.connection.execute("SELECT signature FROM head").fetchone()
    assert signature.encode() in ledger.path.read_bytes()
    append_buyers(ledger.key, [5])
    assert signature.encode() not in ledger.path.read_bytes()


@pytest.mark.parametrize("has_head_file", [True, False])
def test_downgraded_ledger_of_a_format_1_key_names_no_buyer_of_a_format_2_mark(has_head_file, key_workspace):
    ledger = append_buyers(copy_format_1_key(), [1])
    payload = ledger.key.derive_payload("buyer 1")
    execute_sql(ledger.path, DOWNGRADE_SQL + "UPDATE copies SET issued = '2001-01-01T00:00:00+00:00'")
    if has_head_file:
        assert ledger.get_status() is LedgerStatus.MODIFIED
        with pytest.raises(LedgerError, match="was modified"):
            ledger.migrate()
    else:
        ledger.head_path.unlink()
        ledger.migrate()
        assert len(list(Path().glob(f"{ledger.backup_path.name}*"))) == 2
    assert ledger.find_entries(payload, min_format_version=2) == []


@pytest.mark.parametrize("is_migrated_after_edit", [False, True])
def test_edited_message_of_a_format_1_entry_is_detected(is_migrated_after_edit, key_workspace, run_cli):
    ledger = Ledger(copy_format_1_key())
    execute_sql(ledger.path, "UPDATE copies SET message = 'Somebody else' WHERE id = 1")
    if is_migrated_after_edit:
        ledger.migrate()
    assert run_cli("ledger", "old.key", "--check")[0] == 1
    with pytest.raises(LedgerError, match="entry 1 "):
        ledger.find_entries(ledger.key.derive_payload(FORMAT_1_BUYER))


def test_entry_from_a_fork_of_the_ledger_breaks_the_chain(ledger):
    shutil.copy(ledger.path, "before")
    append_buyers(ledger.key, [5]).path.replace("fork")
    shutil.copy("before", ledger.path)
    ledger.head_path.unlink()
    ledger.append([create_record(ledger.key, "buyer 6"), create_record(ledger.key, "buyer 7")])
    execute_sql(ledger.path, "ATTACH 'fork' AS fork; REPLACE INTO copies SELECT * FROM fork.copies WHERE id = 5")
    assert check_ledger(ledger).problems == ["an entry before entry 6 was removed or replaced"]


def test_timestamp_is_verified_only_against_a_trusted_certificate(ledger, authority, run_cli, tmp_path):
    trusted_options = ("--certificate", authority.certificate_path)
    with run_timestamp_authority(tmp_path / "other") as other_authority:
        untrusted_options = ("--certificate", other_authority.certificate_path)
    assert "does not verify" in run_cli("ledger", "studio.key", "--timestamp", authority.url, *untrusted_options)[2]
    assert check_ledger(ledger).timestamps == []

    assert run_cli("ledger", "studio.key", "--timestamp", authority.url, *trusted_options)[0] == 0
    append_buyers(ledger.key, [5])
    exit_status, stdout, _ = run_cli(*CHECK_ARGUMENTS, *trusted_options)
    assert exit_status == 0
    assert "first 4 entries, by CN=TestAuthority: verified" in stdout
    assert "NOT verified" in run_cli(*CHECK_ARGUMENTS)[1]
    assert run_cli(*CHECK_ARGUMENTS, *untrusted_options)[0] == 1
    assert authority.request_count == 2


def test_timestamp_detects_a_rollback_to_an_earlier_head(ledger, authority, run_cli):
    shutil.copy(ledger.path, "earlier")
    append_buyers(ledger.key, [5])
    run_cli("ledger", "studio.key", "--timestamp", authority.url)
    rollback = "ATTACH 'earlier' AS old; REPLACE INTO head SELECT * FROM old.head; DELETE FROM copies WHERE id = 5"
    execute_sql(ledger.path, rollback)
    assert check_ledger(ledger).problems == ["the timestamp of the first 5 entries does not match them"]


def test_modified_or_empty_ledger_is_not_timestamped(key_workspace, authority, run_cli):
    assert "no entries" in run_cli("ledger", "studio.key", "--timestamp", authority.url)[2]
    execute_sql(append_buyers(key_workspace, [1]).path, "UPDATE copies SET issued = '2001'")
    assert "entry 1 " in run_cli("ledger", "studio.key", "--timestamp", authority.url)[2]
    assert authority.request_count == 0


@pytest.mark.parametrize("fault", ["status", "html", "truncated", "replayed", "closed port", "no scheme"])
def test_faulty_authority_prints_one_error_line_and_stores_no_token(fault, ledger, authority, run_cli):
    url, tokens = authority.url, []
    if fault == "replayed":
        authority.transform_token = lambda token: tokens.append(token) or tokens[0]
        run_cli("ledger", "studio.key", "--timestamp", url)
    authority.http_status = 503 if fault == "status" else 200
    if fault in ("html", "truncated"):
        authority.transform_token = lambda token: b"<html>" * 20_000 if fault == "html" else token[:-40]
    with socket.socket() as reserved_socket:  # Bound and not listening, so that the connection is refused.
        reserved_socket.bind(("127.0.0.1", 0))
        url = {"closed port": f"http://127.0.0.1:{reserved_socket.getsockname()[1]}", "no scheme": "tsa"}.get(
            fault, url
        )
        exit_status, stdout, stderr = run_cli("ledger", "studio.key", "--timestamp", url)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert len(check_ledger(ledger).timestamps) == (fault == "replayed")
