"""Progress reporting: a bar on a terminal, and a periodic log line when standard error is redirected."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sized
from time import monotonic

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 20.0

logger = logging.getLogger(__name__)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, delay: float = 1.0
) -> Iterable[Item]:
    """Yield `items` and report progress.

    Args:
        items: The work to iterate over.
        description: Label of the bar or the log line.
        total: Number of items. Defaults to `len(items)` where that is defined.
        delay: Seconds before the bar appears on a terminal.
    """
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(items, description, total, leave=False, delay=delay)
    return _log_progress(items, description, len(items) if total is None and isinstance(items, Sized) else total)


def _log_progress[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    start_time = last_log_time = monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if (now := monotonic()) - last_log_time >= LOG_INTERVAL_SECONDS:
            last_log_time = now
            logger.info(tqdm.format_meter(count, total, now - start_time, ncols=0, prefix=description))
