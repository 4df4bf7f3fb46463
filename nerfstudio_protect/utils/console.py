"""Console output of the package's log records. Only commands enable it; library callers configure `logging`."""

import logging
import sys
import warnings

from nerfstudio_protect.errors import escape_control_characters

PACKAGE_LOGGER = logging.getLogger("nerfstudio_protect")


class _ConsoleHandler(logging.Handler):
    """Writes each record to the current `sys.stderr`, above any progress bar, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(escape_control_characters(self.format(record)), sys.stderr)


_HANDLER = _ConsoleHandler()


def enable_console_logging() -> None:
    """Write the package's records of level INFO and above to standard error, one line each. Idempotent."""
    PACKAGE_LOGGER.setLevel(logging.INFO)
    PACKAGE_LOGGER.addHandler(_HANDLER)
    PACKAGE_LOGGER.propagate = False
    # nerfstudio triggers deprecation warnings in torch that users cannot act on.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|nerfstudio")
    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="nerfstudio")
