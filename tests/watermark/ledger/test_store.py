"""Locating, migrating and appending to a ledger."""

import json
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from nerfstudio_protect.errors import InvalidArgumentError, LedgerError
from nerfstudio_protect.watermark.keys import create_key, load_key
from nerfstudio_protect.watermark.ledger import Ledger, LedgerStatus, SchemeRecord, compute_sha256
from nerfstudio_protect.watermark.ledger.database import Database
from tests.watermark.ledger.helpers import (
    CLI_COMMAND,
    FORMAT_1_BUYER,
    append_buyers,
    copy_format_1_key,
    create_record,
    execute_sql,
)

pytestmark = pytest.mark.usefixtures("key_workspace")

KILLED_WRITER_SCRIPT = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("PRAGMA cache_size = 1")
connection.execute("UPDATE copies SET message = hex(zeroblob(500000))")
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def run_embed(run_cli):
    return lambda key_path, message="new": run_cli(
        "embed", "scene.ply", "-o", f"{message}.ply", "--key", key_path, "--message", message
    )


def list_messages(key):
    return [entry.message for entry in Ledger(key).entries()]


@pytest.mark.parametrize("initial_state", ["new key", "format 1 ledger"])
def test_concurrent_embeds_are_all_recorded(initial_state, key_workspace, run_cli):
    key = key_workspace if initial_state == "new key" else copy_format_1_key()
    if initial_state == "format 1 ledger":
        execute_sql(Ledger(key).path, "DELETE FROM copies WHERE length(payload) < 16")  # Avoids importing torch.
    previous_count = len(Ledger(key).entries())
    arguments = [*CLI_COMMAND, "embed", "scene.ply", "--key", key.path]
    processes = [subprocess.Popen([*arguments, "-o", f"{n}.ply", "--message", f"buyer {n}"]) for n in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    recorded_hashes = {entry.message: entry.output_sha256 for entry in Ledger(key).entries()[previous_count:]}
    assert recorded_hashes == {f"buyer {n}": compute_sha256([Path(f"{n}.ply")]) for n in range(4)}
    assert run_cli("ledger", key.path, "--check")[0] == 0


def test_writer_killed_in_a_transaction_loses_no_entry(key_workspace):
    ledger = append_buyers(key_workspace, [1])
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, ledger.path]).returncode == -signal.SIGKILL
    assert ledger.path.stat().st_size > 500_000
    assert list_messages(key_workspace) == ["buyer 1"]
    assert stat.S_IMODE(ledger.path.stat().st_mode) == 0o600


def test_queries_filter_by_length_original_and_layer(key_workspace):
    ledger = append_buyers(key_workspace, [1, 2])
    learned_record = replace(create_record(key_workspace, "short", 16), weights="/weights", source_sha256="ab" * 32)
    ledger.append(
        [learned_record, replace(create_record(key_workspace, "buyer 1"), output_sha256="cd" * 32, layers=("render",))]
    )
    payloads = [key_workspace.derive_payload(f"buyer {number}") for number in (1, 2)]
    assert ledger.get_payloads().tolist() == sorted(payloads)
    assert ledger.get_payloads(layer="render").tolist() == payloads[:1]
    assert ledger.get_payloads(16, "ab" * 32).tolist() == [key_workspace.derive_payload("short", 16)]
    assert ledger.get_payloads(64, "ab" * 32).tolist() == []
    assert set(ledger.get_schemes()) == {SchemeRecord("keyed", 64, None), SchemeRecord("learned", 16, Path("/weights"))}
    assert ledger.get_originals()["ab" * 32] == [Path(learned_record.source), ledger.get_saved_original_path("ab" * 32)]
    assert [entry.number for entry in ledger.find_entries(payloads[0])] == [1, 4]


def test_payload_collision_is_rejected(key_workspace):
    messages_by_payload = {}
    for number in range(10_000):
        first_message = messages_by_payload.setdefault(key_workspace.derive_payload(str(number), 16), str(number))
        if first_message != str(number):
            break
    ledger = Ledger(key_workspace)
    ledger.append([create_record(key_workspace, first_message, 16)])
    with pytest.raises(InvalidArgumentError, match="same payload"):
        ledger.append([create_record(key_workspace, str(number), 16)])
    assert list_messages(key_workspace) == [first_message]


@pytest.mark.parametrize(
    ("case", "cause"),
    [("deleted", "is missing"), ("copied key", "is missing"), ("other key", "belongs to another key")],
)
def test_embed_does_not_fork_the_ledger_implicitly(case, cause, key_workspace, run_embed, run_cli):
    ledger, key_path = append_buyers(key_workspace, [1]), "studio.key"
    if case == "deleted":
        ledger.path.unlink()
    elif case == "copied key":
        key_path = shutil.copy("studio.key", "copy.key")
    else:
        append_buyers(create_key("other.key"), [2]).path.replace(ledger.path)
    paths_before = set(Path().iterdir())
    exit_status, stdout, stderr = run_embed(key_path)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert set(Path().iterdir()) == paths_before
    assert run_cli("ledger", key_path)[:2] == run_cli("ledger", key_path, "--check")[:2] == (2, "")

    if case == "other key":
        assert run_cli("ledger", key_path, "--create")[0] == 2
        ledger.path.rename("moved")
    assert run_cli("ledger", key_path, "--create")[0] == run_embed(key_path)[0] == 0
    assert list_messages(load_key(key_path)) == ["new"]


def test_unused_format_1_key_starts_its_ledger(run_embed, run_cli):
    key = copy_format_1_key(with_ledger=False)
    assert run_cli("ledger", "old.key")[0] == 0
    exit_status, _, stderr = run_embed("old.key")
    assert (exit_status, list_messages(key)) == (0, ["new"])
    assert "Starting the ledger" in stderr
    assert stat.S_IMODE(Ledger(key).path.stat().st_mode) == 0o600


@pytest.mark.parametrize(("old_name", "new_name"), [("old.key", "renamed.key"), ("old.key.ledger", "old.key.ledger~")])
def test_format_1_key_is_rejected_when_its_ledger_has_another_name(old_name, new_name, run_embed):
    copy_format_1_key()
    Path(old_name).rename(new_name)
    exit_status, _, stderr = run_embed(new_name if new_name.endswith(".key") else "old.key")
    assert exit_status == 2
    assert "is missing" in stderr


@pytest.mark.parametrize("ledger_is_beside_link", [False, True])
def test_symbolic_link_to_a_key_uses_the_existing_ledger(ledger_is_beside_link, key_workspace, run_embed):
    ledger = append_buyers(key_workspace, [1])
    Path("links").mkdir()
    Path("links/link.key").symlink_to(key_workspace.path)
    if ledger_is_beside_link:
        ledger.path.rename("links/link.key.ledger")
    assert run_embed("links/link.key")[0] == 0
    assert list_messages(load_key("links/link.key")) == ["buyer 1", "new"]
    assert len(list(Path().rglob("*.ledger"))) == 1


def test_ledgers_beside_both_link_and_target_are_reported(key_workspace):
    shutil.copy(append_buyers(key_workspace, [1]).path, "link.key.ledger")
    Path("link.key").symlink_to("studio.key")
    assert Ledger(load_key("link.key")).get_status() is LedgerStatus.FORKED


@pytest.mark.parametrize("format_version", [1, 2])
def test_ledger_restored_from_an_sql_dump_is_used(format_version, key_workspace, run_cli):
    key = key_workspace if format_version == 2 else copy_format_1_key()
    ledger = append_buyers(key, [1, 2]) if format_version == 2 else Ledger(key)
    entries = ledger.entries()
    with closing(sqlite3.connect(ledger.path)) as connection:
        dump = "\n".join(connection.iterdump())
    ledger.path.unlink()
    execute_sql(ledger.path, dump)
    assert (ledger.get_status(), ledger.entries()) == (LedgerStatus.OK, entries)
    assert append_buyers(key, [3]).entries()[:-1] == entries
    assert run_cli("ledger", key.path, "--check")[0] == 0


def test_keygen_rejects_the_path_of_an_earlier_keys_ledger(key_workspace, run_cli):
    append_buyers(key_workspace, [1])
    assert run_cli("keygen", "studio.key")[0] == 2
    key_workspace.path.unlink()
    assert "ledger of an earlier key" in run_cli("keygen", "studio.key")[2]
    assert list_messages(create_key("studio.key")) == []
    assert list_messages(key_workspace) == ["buyer 1"]


def test_newer_or_corrupt_ledger_is_rejected(key_workspace, run_embed):
    ledger = Ledger(key_workspace)
    execute_sql(ledger.path, "PRAGMA user_version = 3")
    with pytest.raises(LedgerError, match="newer format"):
        ledger.entries()
    ledger.path.write_text("buyers\n" * 100)
    assert "cannot use the ledger" in run_embed("studio.key")[2]
    assert not Path("new.ply").exists()


def test_migration_keeps_every_entry_and_a_backup(run_cli):
    ledger = Ledger(copy_format_1_key())
    execute_sql(ledger.path, "DELETE FROM copies WHERE id = 2")
    content, listing = ledger.path.read_bytes(), run_cli("ledger", "old.key", "--json")[1]
    assert "unsigned" in run_cli("ledger", "old.key", "--check")[1]
    assert ledger.path.read_bytes() == content

    assert run_cli("ledger", "old.key", "--migrate")[0] == 0
    assert ledger.backup_path.read_bytes() == content
    assert stat.S_IMODE(ledger.backup_path.stat().st_mode) == 0o600
    assert run_cli("ledger", "old.key", "--json")[1] == listing
    assert [json.loads(line)["number"] for line in listing.splitlines()] == [1, 3, 4, 5]
    assert "is intact" in run_cli("ledger", "old.key", "--check")[1]
    assert append_buyers(ledger.key, [1]).entries()[-1].number == 6


def test_interrupted_migration_changes_nothing_and_can_be_repeated(monkeypatch):
    ledger = Ledger(copy_format_1_key())
    content, entries = ledger.path.read_bytes(), ledger.entries()
    insert_entries = Database.insert_entries

    def insert_then_interrupt(*arguments):
        insert_entries(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Database, "insert_entries", insert_then_interrupt)
        ledger.migrate()
    assert ledger.path.read_bytes() == content
    ledger.migrate()
    assert (ledger.get_status(), ledger.entries()) == (LedgerStatus.OK, entries)


def test_read_only_format_1_ledger_opens_and_rejects_new_copies(run_embed, monkeypatch):
    ledger = Ledger(copy_format_1_key())
    ledger.path.chmod(0o400)
    content = ledger.path.read_bytes()
    monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & stat.S_IWUSR))  # Also for root.
    assert len(ledger.find_entries(ledger.key.derive_payload(FORMAT_1_BUYER))) == 4
    assert "read-only" in run_embed("old.key")[2]
    assert ledger.path.read_bytes() == content
    assert not ledger.backup_path.exists()
