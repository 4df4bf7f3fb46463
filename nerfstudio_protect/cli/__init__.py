"""The ns-protect command.

Each module of this package that defines `run` and `add_arguments` is a subcommand, and its docstring is the help text.
These modules import the library inside `run`, which keeps `--help` fast.
"""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

from nerfstudio_protect import __version__
from nerfstudio_protect.errors import ProtectError, escape_control_characters

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def create_parser() -> argparse.ArgumentParser:
    """Create the parser of ns-protect and of all its subcommands."""
    description = "Watermark Gaussian splats, and protect scenes from machine learning models."
    parser = argparse.ArgumentParser(prog="ns-protect", description=description)
    parser.add_argument("--version", action="version", version=f"ns-protect {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module_info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        if hasattr(module, "run"):
            name = module_info.name.replace("_", "-")
            subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
            subparser.add_argument("--version", action="version", version=f"ns-protect {__version__}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    arguments = create_parser().parse_args(argv)
    from nerfstudio_protect.utils.console import enable_console_logging

    enable_console_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding may lack a character of a buyer's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments)
    except (ProtectError, OSError) as error:
        print(f"ns-protect: {escape_control_characters(str(error))}", file=sys.stderr)
        return EXIT_ERROR
    except MemoryError:
        print("ns-protect: out of memory", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
