"""Write copies of splats, each watermarked for one buyer."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nerfstudio_protect.cli import EXIT_ERROR, options
from nerfstudio_protect.errors import InvalidArgumentError, escape_control_characters
from nerfstudio_protect.splats.formats.registry import WRITABLE_SUFFIXES

if TYPE_CHECKING:
    from nerfstudio_protect.watermark.keys import Key
    from nerfstudio_protect.watermark.schemes import Scheme

FORMATS = tuple(suffix.removeprefix(".") for suffix in WRITABLE_SUFFIXES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN", help="the unmarked splat, or a directory of splats")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help=f"the copy, whose suffix selects the format ({', '.join(WRITABLE_SUFFIXES)}); "
        "with a directory as IN or with --buyers, a directory",
    )
    parser.add_argument("--key", type=Path, required=True, help="a key from `keygen`; its ledger records the copies")
    buyer_group = options.add_buyer_arguments(parser, required=True, purpose="to mark the copy for")
    buyer_group.add_argument("--buyers", type=Path, metavar="LIST.csv", help="make a copy for each row of this list")
    buyer_group.add_argument("--image", type=Path, metavar="FILE", help="embed a small image, with the learned scheme")
    parser.add_argument(
        "--column",
        nargs="+",
        action="extend",
        metavar="NAME",
        help='the columns of --buyers that identify an order (default: "buyer" or "message")',
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="format of the copies in a directory (default: each original's)"
    )
    parser.add_argument("--refine", action="store_true", help="optimize the copy against renders, which takes minutes")
    parser.add_argument(
        "--render-mark",
        action="store_true",
        help="also add a low-amplitude color shift that is detected without the original",
    )
    options.add_cameras_argument(parser)
    parser.add_argument(
        "--no-radiance",
        dest="radiance",
        action="store_false",
        help="omit the radiance layer, which traces screenshots, videos and retrained scenes",
    )
    options.add_overwrite_argument(parser)
    options.add_worker_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.splats.formats import is_scene
    from nerfstudio_protect.watermark.keys import load_key

    is_single_copy = is_scene(arguments.source) and arguments.buyers is None
    if is_single_copy and (arguments.format or arguments.scheduler):
        raise InvalidArgumentError(
            f"--format and --scheduler require a directory or --buyers; the suffix of {arguments.output} is the format"
        )
    if arguments.column and arguments.buyers is None:
        raise InvalidArgumentError("--column requires --buyers")
    if arguments.cameras and not is_scene(arguments.source):
        raise InvalidArgumentError(f"--cameras describes one scene, and {arguments.source} is a directory of scenes")
    key = load_key(arguments.key)
    scheme = _create_scheme(arguments, is_single_copy)
    return (_embed_copy if is_single_copy else _embed_catalogue)(arguments, key, scheme)


def _create_scheme(arguments: argparse.Namespace, is_single_copy: bool) -> Scheme:
    scheme = options.create_scheme(arguments, bool(arguments.image), arguments.image)
    if not arguments.refine and not arguments.render_mark:
        if arguments.cameras:
            raise InvalidArgumentError("--cameras requires --refine or --render-mark; other marks need no renders")
        return scheme
    if not scheme.capabilities.supports_render_mark:
        raise InvalidArgumentError(
            "--refine and --render-mark require the keyed scheme; the learned one always refines"
        )
    from nerfstudio_protect.watermark.refined_scheme import RefinedScheme

    catalogue_output = Path(f"copy.{arguments.format}") if arguments.format else arguments.source
    cameras = options.read_cameras_argument(arguments)
    return RefinedScheme.writing(
        arguments.output if is_single_copy else catalogue_output, arguments.render_mark, cameras
    )


def _embed_copy(arguments: argparse.Namespace, key: Key, scheme: Scheme) -> int:
    from nerfstudio_protect.watermark.embedding import embed
    from nerfstudio_protect.watermark.keys import format_payload

    copy = embed(
        arguments.source,
        arguments.output,
        key,
        arguments.message,
        options.parse_payload_argument(arguments, scheme),
        scheme,
        overwrite=arguments.overwrite,
        radiance=arguments.radiance,
    )
    path, payload = escape_control_characters(str(copy.path)), format_payload(copy.payload, scheme.bits)
    print(f"Wrote {path}: {copy.gaussian_count:,} Gaussians, marked with payload {payload} and read back.")
    if copy.non_finite_count:
        print(f"{copy.non_finite_count:,} Gaussians have non-finite values, and were copied unmarked.")
    if detections := copy.trial_detections:
        print(f"The render mark was found in {sum(detections)} of {len(detections)} trial JPEG images.")
    return 0


def _embed_catalogue(arguments: argparse.Namespace, key: Key, scheme: Scheme) -> int:
    from tqdm import tqdm

    from nerfstudio_protect.utils.progress import track_progress
    from nerfstudio_protect.watermark.catalogue.buyers import read_buyers
    from nerfstudio_protect.watermark.catalogue.issuing import issue, plan_orders

    orders = plan_orders(
        arguments.source,
        arguments.output,
        key,
        buyers=arguments.buyers and read_buyers(arguments.buyers, arguments.column),
        message=scheme.message or arguments.message,
        payload=options.parse_payload_argument(arguments, scheme),
        suffix=arguments.format and f".{arguments.format}",
        bits=scheme.bits,
    )
    workers = options.create_workers(arguments, scheme)
    receipts = issue(orders, key, scheme, workers, overwrite=arguments.overwrite, radiance=arguments.radiance)
    issued_count, errors = 0, []
    for receipt in track_progress(receipts, "Marking", len(orders)):
        if receipt.is_newly_issued:
            issued_count += 1
            tqdm.write(escape_control_characters(f"Wrote {receipt.order.output}"))
        elif receipt.error:
            line = escape_control_characters(f"ns-protect: no copy of {receipt.order.source}: {receipt.error}")
            if line not in errors:
                tqdm.write(line, sys.stderr)
            errors.append(line)
    existing_count = len(orders) - issued_count - len(errors)
    print(
        f"Copies written and verified: {issued_count:,}. Already issued: {existing_count:,}. Failed: {len(errors):,}."
    )
    return EXIT_ERROR if errors else 0
