"""Watermark and protect a generated scene. No GPU is needed."""

import argparse
from functools import partial
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="a new directory (default: ./demo-XXXXXXXX)")


def run(arguments: argparse.Namespace) -> int:
    from nerfstudio_protect.demo.run import run_demo

    print("Wrote", " and ".join(map(str, run_demo(arguments.output, partial(print, flush=True)))))
    return 0
