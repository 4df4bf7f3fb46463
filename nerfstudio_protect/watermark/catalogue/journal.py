"""Results of an unfinished verification run, stored in the user's cache directory so that the run can resume."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from nerfstudio_protect.errors import ProtectError
from nerfstudio_protect.splats.formats import stored_files


class Journal:
    """One file per result, so concurrent runs need no lock. A record that cannot be read or written is a cache miss.

    Args:
        run_key: JSON value of all inputs of a result other than the suspect.
        paths: The suspects of the run. Their state is captured now, so a later change invalidates the result.
    """

    def __init__(self, run_key: object, paths: Sequence[Path]) -> None:
        self._directory = platformdirs.user_cache_path("nerfstudio-protect")
        run_digest = _hash_json(run_key)
        self._record_paths = {
            path: self._directory / f"verdict-{_hash_json([run_digest, str(path)])}.json" for path in paths
        }
        self._file_states = {path: _get_file_state(path) for path in paths}

    def read_result(self, path: Path) -> Any:
        """Return the JSON value that was stored for the suspect at `path` in its current state, or None."""
        with suppress(OSError, ValueError):
            file_state, result = json.loads(self._record_paths[path].read_bytes())
            if file_state and file_state == self._file_states[path]:
                return result
        return None

    def write_result(self, path: Path, result: object) -> None:
        """Store the JSON value `result` for the suspect at `path`, readable only by the user."""
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
            self._record_paths[path].touch(mode=0o600)
            self._record_paths[path].write_text(json.dumps([self._file_states[path], result]))

    def delete_results(self) -> None:
        """Delete the records of this run's suspects."""
        for record_path in self._record_paths.values():
            with suppress(OSError):
                record_path.unlink()


def _get_file_state(path: Path) -> str | None:
    """Return a digest that changes whenever a file of the suspect at `path` does, or None if one is unreadable."""
    try:
        file_stats = [file.stat() for file in stored_files(path)]
    except (ProtectError, OSError):
        return None
    return _hash_json(
        [
            (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns, file_stat.st_ino)
            for file_stat in file_stats
        ]
    )


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
