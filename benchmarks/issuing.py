"""Wall-clock time of `embed` against splat-transform, and of `embed` and `verify` against the size of the ledger.

    NS_PROTECT_DATA=DATA python -m benchmarks.issuing [CASE ...] [--output DIRECTORY]

Run it on an idle machine, with splat-transform on PATH.
"""

import hashlib
import shutil
from dataclasses import replace

from benchmarks.common import BenchmarkCases, format_table, get_data_directory, time_command
from benchmarks.keyed.trials import create_collage
from nerfstudio_protect import create_key, embed, read_splats, write_splats
from nerfstudio_protect.watermark.keys import format_payload
from nerfstudio_protect.watermark.ledger import CopyRecord, Ledger

BUYER_COUNTS = (10, 100_000)
REPEAT_COUNT = 3
CONVERSIONS = (("tarot.splat", ".ply"), ("guitar.compressed.ply", ".spz"), ("donut.ply", ".sog"))


def create_ledgers(directory):
    """Create a key for each of BUYER_COUNTS. Each entry is a copy of the same original, which is the worst case."""
    shutil.copyfile(get_data_directory() / "splats" / "guitar.compressed.ply", source := directory / "known.ply")
    for buyer_count in BUYER_COUNTS:
        key = create_key(directory / f"{buyer_count}.key")
        embed(source, directory / f"{buyer_count}.ply", key, "buyer")
        (entry,) = Ledger(key).entries()
        template = CopyRecord(**{name: getattr(entry, name) for name in CopyRecord.__dataclass_fields__})
        records = [
            replace(
                template,
                payload=format_payload(key.derive_payload(message)),
                message=message,
                output=f"/sold/{message}.ply",
                output_sha256=hashlib.sha256(message.encode()).hexdigest(),
            )
            for message in map("buyer {}".format, range(1, buyer_count))
        ]
        Ledger(key).append(records)
    return str(directory.resolve())


def time_ledger_sizes(directory, ledger_directory):
    """Time each command with both ledgers."""
    shutil.copyfile(get_data_directory() / "splats" / "donut.ply", directory / "unrelated.ply")
    commands = {
        "embed an original that the ledger lists": "embed {0}/known.ply -o known-{1}.ply --message new",
        "embed a new original": "embed unrelated.ply -o new-{1}.ply --message new",
        "verify a copy": "verify {0}/{1}.ply",
        "verify an unrelated scene": "verify unrelated.ply",
    }
    rows = []
    for description, command in commands.items():
        seconds = []
        for count in BUYER_COUNTS:
            arguments = f"{command} --key {{0}}/{{1}}.key".split()
            arguments = [argument.format(ledger_directory, count) for argument in arguments]
            seconds.append(time_command(directory, *arguments, repeats=REPEAT_COUNT)[0])
        rows.append([description, *(f"{value:.2f} s" for value in seconds), f"{seconds[1] / seconds[0]:.2f}"])
    return format_table(["ns-protect", *(f"{count:,} buyers" for count in BUYER_COUNTS), "Ratio"], rows)


def time_conversions(directory, conversions):
    """Time `embed` of a new original, and splat-transform's conversion between the same formats."""
    create_key(directory / "studio.key")
    rows = []
    for source, suffix in conversions:
        arguments = ("embed", source, "-o", f"copy{suffix}", "--key", "studio.key", "--message", "a", "--overwrite")
        embed_seconds = time_command(directory, *arguments, repeats=REPEAT_COUNT)[0]
        arguments = ("--quiet", "--overwrite", "--gpu", "cpu", source, f"converted{suffix}")
        converter_seconds = time_command(directory, *arguments, program="splat-transform", repeats=REPEAT_COUNT)[0]
        timing_cells = (
            f"{embed_seconds:.2f} s",
            f"{converter_seconds:.2f} s",
            f"{embed_seconds / converter_seconds:.2f}",
        )
        rows.append([source.name, f"{len(read_splats(source)):,}", suffix, *timing_cells])
    return format_table(["Source", "Gaussians", "Output", "embed", "splat-transform", "Ratio"], rows)


def time_large_conversions(directory, sh_degree):
    write_splats(create_collage(1_000_000, sh_degree), source := directory.resolve() / f"degree-{sh_degree}.ply")
    return time_conversions(directory, [(source, ".ply"), (source, ".compressed.ply")])


def create_cases(cases):
    scans = [(get_data_directory() / "splats" / name, suffix) for name, suffix in CONVERSIONS]
    return {
        "ledgers": create_ledgers,
        "buyers": lambda directory: time_ledger_sizes(directory, cases["ledgers"]),
        "scans": lambda directory: time_conversions(directory, scans),
        "degree_0": lambda directory: time_large_conversions(directory, 0),
        "degree_3": lambda directory: time_large_conversions(directory, 3),
    }


if __name__ == "__main__":
    results = BenchmarkCases(create_cases).run_from_command_line(__doc__, "benchmark-results/issuing")
    print(*(table for name, table in results.items() if name != "ledgers"), sep="\n\n")
