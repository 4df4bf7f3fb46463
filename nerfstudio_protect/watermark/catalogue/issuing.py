"""Issuing copies of many scenes for many buyers.

Only the calling process writes the ledger and the output paths. A worker writes each copy to a temporary path that the
caller chose, so a task that runs twice still issues one copy.
"""

import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path

from filelock import FileLock, Timeout

from nerfstudio_protect.errors import InvalidArgumentError, OutputExistsError, ProtectError, UnreadableFileError
from nerfstudio_protect.splats.formats import (
    check_conversion,
    check_writable,
    estimate_working_memory,
    get_copy_name,
    read_splats,
    splat_files,
)
from nerfstudio_protect.utils.atomic_write import remove_stale_temp_files
from nerfstudio_protect.watermark.issuer import Buyer, Issuer, Original, log_omissions
from nerfstudio_protect.watermark.keys import Key, format_payload, normalize_message, resolve_payload
from nerfstudio_protect.watermark.schemes import KEYED, Scheme
from nerfstudio_protect.workers import Workers

MAX_BATCH_SIZE = 8
"""The maximum number of copies that are made from one read of a scene."""
MIN_BATCH_COUNT = 32
"""Short catalogues get smaller batches, so that all workers have tasks."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """One copy to issue."""

    source: Path
    output: Path
    message: str | None
    payload: int
    buyer_directory: Path
    """The directory that is delivered to the buyer. It contains `output`, and must contain no other buyer's copy."""
    output_directory: Path
    """`buyer_directory` or its parent. Runs that share it are serialized by a lock."""

    @property
    def buyer(self) -> Buyer:
        """The recipient of the copy."""
        return Buyer(self.payload, self.message)


@dataclass(frozen=True)
class Receipt:
    """The outcome of one order."""

    order: Order
    is_newly_issued: bool = False
    """False if the copy already existed, or if there is an `error`."""
    error: str | None = None


def plan_orders(
    source: str | Path,
    output_directory: str | Path,
    key: Key,
    buyers: Sequence[str] | None = None,
    message: str | None = None,
    payload: int | None = None,
    suffix: str | None = None,
    bits: int = 64,
) -> list[Order]:
    """List the copies of a catalogue. Nothing is written.

    Args:
        source: A scene, or a directory that is searched for scenes.
        output_directory: Receives the copies, at the same relative paths as in `source`.
        key: Secret key, from which the payloads are derived.
        buyers: Messages. Each gets a subdirectory of `output_directory`. Excludes `message` and `payload`.
        message: Message of a single buyer.
        payload: Payload of a single buyer.
        suffix: Format of all copies, such as ".spz". Defaults to the format of each original.
        bits: Payload length of the scheme.

    Returns:
        One order for each scene and buyer.

    Raises:
        InvalidArgumentError: `output_directory` is a file or is inside `source`, or two copies would have the same
            path or two buyers the same payload.
        UnreadableFileError: `source` contains no scene.
    """
    source, output_directory = Path(source), Path(output_directory)
    if output_directory.exists() and not output_directory.is_dir():
        raise InvalidArgumentError(f"{output_directory} is a file; multiple copies require an output directory")
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise InvalidArgumentError(f"{output_directory} is inside {source}, where copies would be read as originals")
    scenes = splat_files(source)
    if not source.exists() or not scenes:
        raise UnreadableFileError(f"no splat file found at {source}")
    if buyers is None:
        buyer = Buyer(resolve_payload(key, message, payload, bits), message and normalize_message(message))
        directories = {buyer: output_directory}
    else:
        directories = {
            buyer: output_directory / _get_directory_name(buyer, key) for buyer in _derive_buyers(buyers, key, bits)
        }
    return [
        Order(scene, directory / relative_path, buyer.message, buyer.payload, directory, output_directory)
        for scene, relative_path in _plan_relative_paths(source, scenes, suffix).items()
        for buyer, directory in directories.items()
    ]


def issue(
    orders: Sequence[Order],
    key: Key,
    scheme: Scheme = KEYED,
    workers: Workers | None = None,
    *,
    overwrite: bool = False,
    radiance: bool = True,
) -> Iterator[Receipt]:
    """Issue the copies that do not exist yet. The iterator is lazy, so it must be consumed.

    Args:
        orders: Result of `plan_orders`.
        key: Secret key. Its ledger records the copies.
        scheme: Scheme of the native layer.
        workers: The worker pool. Defaults to all local cores.
        overwrite: Whether to replace every output that exists, including finished copies.
        radiance: Whether to add the radiance layer.

    Yields:
        One receipt for each order, as it finishes. An order that fails does not stop the others.

    Raises:
        InvalidArgumentError: `orders` were planned for another key or payload length.
        OutputExistsError: Before any work, if a buyer's directory contains another buyer's copy, or the overwrite
            policy protects an output path.
        LedgerError: The ledger is missing, read-only, modified, or belongs to another key.
    """
    issuer = Issuer(key, scheme, overwrite=overwrite, radiance=radiance)
    orders = [_make_paths_absolute(order) for order in dict.fromkeys(orders)]
    for buyer in {order.buyer for order in orders}:
        if issuer.resolve_buyer(buyer.message, None if buyer.message else buyer.payload) != buyer:
            raise InvalidArgumentError(f"orders must be planned with the same key, and with bits={scheme.bits}")
    with _lock_directories(issuer, {order.output_directory for order in orders}):
        _check_buyer_directories(issuer, orders)
        receipts, pending_orders = _partition_orders(issuer, orders)
        yield from receipts
        remove_stale_temp_files(order.output for order in orders)
        yield from _run_orders(issuer, pending_orders, workers or Workers())


@dataclass(frozen=True)
class _Batch:
    """One worker task."""

    original: Original
    orders: tuple[Order, ...]
    temp_paths: tuple[Path, ...]


@dataclass(frozen=True)
class _StagedCopy:
    """A copy that a worker has written to its temporary path."""

    sha256: str
    layers: tuple[str, ...]
    omissions: list[str]
    """Result of `check_conversion`. The calling process logs it, because a worker's log may not be shown."""


def _derive_buyers(messages: Iterable[str], key: Key, bits: int) -> list[Buyer]:
    buyers: dict[int, Buyer] = {}
    for message in map(normalize_message, messages):
        payload = key.derive_payload(message, bits)
        if (other_message := buyers.setdefault(payload, Buyer(payload, message)).message) != message:
            raise InvalidArgumentError(
                f'"{message}" has the same {bits}-bit payload as "{other_message}"; use another message'
            )
    return list(buyers.values())


def _get_directory_name(buyer: Buyer, key: Key) -> str:
    """Return a portable, unique directory name: the words of `buyer.message` and a prefix of its payload."""
    assert buyer.message is not None
    return "-".join([*re.findall(r"\w+", buyer.message[:40]), format_payload(key.derive_payload(buyer.message))[:12]])


def _plan_relative_paths(source: Path, scenes: Sequence[Path], suffix: str | None) -> dict[Path, Path]:
    relative_paths: dict[Path, Path] = {}
    scenes_by_name: dict[str, Path] = {}
    for scene in scenes:
        path = (Path() if scene == source else scene.parent.relative_to(source)) / get_copy_name(scene, suffix)
        check_writable(path, scene)
        if (other_scene := scenes_by_name.setdefault(str(path).casefold(), scene)) != scene:
            raise InvalidArgumentError(f"the copies of {other_scene} and {scene} would both be named {path}")
        relative_paths[scene] = path
    return relative_paths


def _make_paths_absolute(order: Order) -> Order:
    """Return `order` with absolute paths, because a worker may have another working directory."""
    return replace(order, source=order.source.absolute(), output=order.output.absolute())


@contextmanager
def _lock_directories(issuer: Issuer, directories: Iterable[Path]) -> Iterator[None]:
    """Wait until no other run of this key writes to `directories`. Lock files are beside the ledger, not delivered."""
    lock_directory = issuer.ledger.path.with_name(f".{issuer.ledger.path.name}.locks")
    lock_directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        for directory in sorted({directory.resolve() for directory in directories}):
            lock = FileLock(lock_directory / f"{zlib.crc32(os.fsencode(directory)):08x}")
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                logger.info("Waiting for another run that writes to %s.", directory)
                stack.enter_context(lock)
        yield


def _check_buyer_directories(issuer: Issuer, orders: Sequence[Order]) -> None:
    for directory, buyer in {(order.buyer_directory, order.buyer) for order in orders}:
        for path in splat_files(directory) if directory.is_dir() else []:
            for entry in issuer.find_copy_entries(path):
                if other_buyer := issuer.describe_other_buyer(entry.payload, [buyer]):
                    raise OutputExistsError(
                        f"{directory} contains {path}, a copy for {other_buyer}, which would be delivered to another "
                        "buyer; choose another output directory"
                    )


def _partition_orders(issuer: Issuer, orders: Sequence[Order]) -> tuple[list[Receipt], dict[Original, list[Order]]]:
    """Return the receipts of the orders that need no work, and the other orders by their original."""
    orders_by_source = defaultdict(list)
    for order in orders:
        orders_by_source[order.source].append(order)
    source_paths = {source.resolve() for source in orders_by_source}
    for order in orders:
        if order.output.resolve() in source_paths:
            raise OutputExistsError(f"cannot write {order.output}: it is an input; choose another output directory")
    receipts, pending_orders = [], defaultdict(list)
    for source, source_orders in orders_by_source.items():
        try:
            original = Original.from_path(source)
        except ProtectError as error:
            receipts += [Receipt(order, error=str(error)) for order in source_orders]
            continue
        for order in source_orders:
            if not issuer.overwrite and issuer.is_copy(original, order.buyer, order.output):
                receipts.append(Receipt(order))
                continue
            if order.output.parent.is_dir():
                issuer.validate_output(original, order.buyer, order.output)
            pending_orders[original].append(order)
    return receipts, pending_orders


def _run_orders(issuer: Issuer, pending_orders: dict[Original, list[Order]], workers: Workers) -> Iterator[Receipt]:
    batch_size = max(1, min(MAX_BATCH_SIZE, sum(map(len, pending_orders.values())) // MIN_BATCH_COUNT))
    staging_contexts: dict[Order, ExitStack] = {}
    """The open `Issuer.stage_copy` of each order that was submitted to a worker."""

    def open_staging_context(original: Original, order: Order) -> Path:
        order.output.parent.mkdir(parents=True, exist_ok=True)
        return staging_contexts.setdefault(order, ExitStack()).enter_context(
            issuer.stage_copy(original, order.buyer, order.output)
        )

    batches = (
        _Batch(original, orders, tuple(open_staging_context(original, order) for order in orders))
        for original, original_orders in pending_orders.items()
        for orders in batched(original_orders, batch_size)
    )
    bytes_per_task = estimate_working_memory(original.path for original in pending_orders)
    try:
        for batch, outcomes in workers.run(partial(_write_batch, issuer), batches, bytes_per_task):
            for index, order in enumerate(batch.orders):
                outcome = outcomes if isinstance(outcomes, ProtectError) else outcomes[index]
                if isinstance(outcome, _StagedCopy) and order == pending_orders[batch.original][0]:
                    log_omissions(batch.original, outcome.omissions)
                yield _finish_order(issuer, batch.original, order, staging_contexts.pop(order), outcome)
    except BaseException as error:
        for staging_context in staging_contexts.values():  # Exiting with an exception discards the temporary path.
            staging_context.__exit__(type(error), error, error.__traceback__)
        raise


def _finish_order(
    issuer: Issuer, original: Original, order: Order, staging_context: ExitStack, outcome: _StagedCopy | ProtectError
) -> Receipt:
    try:
        with staging_context:
            if isinstance(outcome, ProtectError):
                raise outcome
            issuer.record_copy(original, order.buyer, order.output, outcome.sha256, outcome.layers)
    except (ProtectError, OSError) as error:
        return Receipt(order, error=str(error))
    return Receipt(order, is_newly_issued=True)


def _write_batch(issuer: Issuer, batch: _Batch) -> list[_StagedCopy | ProtectError]:
    original = batch.original
    splats = read_splats(original.path)
    issuer.check_unmarked(splats, [order.buyer for order in batch.orders], str(original.path), original.sha256)
    outcomes: list[_StagedCopy | ProtectError] = []
    for order, temp_path in zip(batch.orders, batch.temp_paths, strict=True):
        try:
            omissions = check_conversion(splats, order.output)
            result = issuer.mark_scene(splats, original, order.buyer, order.output)
            sha256 = issuer.write_copy(result.splats, temp_path, order.buyer, order.output).sha256
            outcomes.append(_StagedCopy(sha256, result.layers, omissions))
        except ProtectError as error:
            outcomes.append(error)
    return outcomes
