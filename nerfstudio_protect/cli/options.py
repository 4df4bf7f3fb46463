"""Options that several subcommands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from nerfstudio_protect.errors import InvalidArgumentError

if TYPE_CHECKING:
    from nerfstudio_protect.splats.cameras import Camera
    from nerfstudio_protect.watermark.schemes import Scheme
    from nerfstudio_protect.workers import Workers


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--overwrite`, which every subcommand that writes files has."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace existing outputs; keys, ledgers and inputs are never replaced"
    )


def add_cameras_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--cameras`, which `read_cameras_argument` reads."""
    parser.add_argument(
        "--cameras",
        type=Path,
        metavar="transforms.json",
        help="cameras to render the scene from, in its coordinate frame (default: selected automatically)",
    )


def add_certificate_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--certificate`, a list of paths for `read_certificates`."""
    parser.add_argument(
        "--certificate",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="ROOT.pem",
        help="root certificates of the timestamp authorities that you trust",
    )


def add_buyer_arguments(
    parser: argparse.ArgumentParser, required: bool, purpose: str
) -> argparse._MutuallyExclusiveGroup:
    """Add `--scheme` and `--weights`, and return the exclusive group of `--message` and `--payload`."""
    parser.add_argument("--scheme", choices=("keyed", "learned"), help="scheme of the native mark (default: keyed)")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="output of `learn`, for the learned scheme")
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--message", metavar="TEXT", help=f"the buyer {purpose}, as any text")
    group.add_argument("--payload", metavar="HEX", help=f"the buyer {purpose}, as 16 hexadecimal digits; 4 if learned")
    return group


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--workers` and `--scheduler`, which `create_workers` reads."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--workers", type=int, metavar="N", help="number of processes (default: as many as cores and memory allow)"
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, which receives the keys")


def create_scheme(arguments: argparse.Namespace, uses_images: bool, image: Path | None = None) -> Scheme:
    """Create the scheme that `arguments` select. An option that only the learned scheme has selects it.

    Args:
        arguments: Parsed options of `add_buyer_arguments`.
        uses_images: Whether the command embeds or extracts an image.
        image: The image to embed.

    Returns:
        The scheme.

    Raises:
        InvalidArgumentError: `--scheme keyed` is combined with an option of the learned scheme.
    """
    needs_learned_scheme = uses_images or arguments.weights
    if arguments.scheme == "keyed" and needs_learned_scheme:
        raise InvalidArgumentError("--image, --image-out and --weights require --scheme learned, got --scheme keyed")
    if arguments.scheme == "learned" or needs_learned_scheme:
        from nerfstudio_protect.watermark.learned.scheme import LearnedScheme

        return LearnedScheme(arguments.weights, image)
    from nerfstudio_protect.watermark.schemes import KEYED

    return KEYED


def parse_payload_argument(arguments: argparse.Namespace, scheme: Scheme) -> int | None:
    """Return `--payload` as an integer of `scheme.bits` bits, or None if it is absent."""
    from nerfstudio_protect.watermark.keys import parse_payload

    return None if arguments.payload is None else parse_payload(arguments.payload, scheme.bits)


def read_cameras_argument(arguments: argparse.Namespace) -> list[Camera]:
    """Return the cameras of `--cameras`, or an empty list if it is absent."""
    if not arguments.cameras:
        return []
    from nerfstudio_protect.splats.cameras import read_cameras

    return read_cameras(arguments.cameras)


def create_workers(arguments: argparse.Namespace, scheme: Scheme) -> Workers:
    """Create the workers that `arguments` select. A scheme that uses torch defaults to one process."""
    from nerfstudio_protect.workers import Workers

    if arguments.workers is None and scheme.capabilities.uses_torch:
        return Workers(1, arguments.scheduler)
    return Workers(arguments.workers, arguments.scheduler)
