"""Utilities that the benchmarks share: cached results, command timing, tables and PSNR."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

from nerfstudio_protect.splats.render import render
from nerfstudio_protect.utils.atomic_write import atomic_write


def get_data_directory():
    """Return the directory that NS_PROTECT_DATA names."""
    return Path(os.environ["NS_PROTECT_DATA"]).resolve()


def load_or_measure(directory, name, measure):
    """Return the cached result `name`, or call `measure` with a generator seeded by `name` and cache its result."""
    path = directory / f"{name}.json"
    if not path.exists():
        print(f"Measuring {name}", flush=True)
        with atomic_write(path) as temp_path:
            temp_path.write_text(json.dumps(measure(np.random.default_rng(zlib.crc32(name.encode())))))
    return json.loads(path.read_text())


class BenchmarkCases:
    """Named measurements, each with its own output directory. A case runs when its result is first requested."""

    def __init__(self, create_cases, output=None):
        """`create_cases` maps names to functions. It receives this object, so that one case can depend on another."""
        self.functions, self.output = create_cases(self), output

    def __getitem__(self, name):
        def measure(_):
            shutil.rmtree(self.output / name, ignore_errors=True)
            (self.output / name).mkdir(parents=True)
            with contextlib.redirect_stdout(sys.stderr):
                return self.functions[name](self.output / name)

        self.output.mkdir(parents=True, exist_ok=True)
        return load_or_measure(self.output, name, measure)

    def get_run_config_path(self, name):
        """Return the config.yml of the protected run that case `name` produced."""
        self[name]
        return find_protected_run(self.output / name)

    def run_from_command_line(self, description, output):
        """Run the cases named on the command line, and return their results by name."""
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(self.functions)}; all by default")
        parser.add_argument("--output", type=Path, default=Path(output))
        arguments = parser.parse_args()
        if unknown_names := set(arguments.cases) - set(self.functions):
            parser.error(f"unknown CASE {unknown_names.pop()}")
        self.output = arguments.output
        return {name: self[name] for name in arguments.cases or self.functions}


def find_protected_run(directory):
    """Return the config.yml of the latest finished aegis-nerfacto run in `directory`."""
    return max(directory.glob("*/aegis-nerfacto/*/check.json")).with_name("config.yml")


MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""
"""Runs in a small intermediate process, because a child's peak RSS starts at that of its parent."""


def time_command(directory, *arguments, program=None, repeats=1):
    """Return the seconds and peak megabytes of the fastest of `repeats` runs of `program`, by default ns-protect."""
    runs = []
    for _ in range(repeats):
        command = [
            sys.executable,
            "-c",
            MEASUREMENT_SCRIPT,
            program or Path(sys.executable).with_name("ns-protect"),
            *arguments,
        ]
        result = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True, check=True)
        status, seconds, megabytes = map(float, result.stdout.split())
        assert status == 0 or (status == 1 and "Traceback" not in result.stderr), result.stderr
        runs.append((seconds, megabytes))
    return min(runs)


def cache_first_result(function):
    """Wrap `function` so that every call returns the result of the first."""
    results = []

    def get_cached_result(*arguments, **options):
        if not results:
            results.append(function(*arguments, **options))
        return results[0]

    return get_cached_result


def format_table(header, rows):
    """Format `header` and `rows` as a Markdown table."""
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def compute_covered_psnr(original, copy, cameras):
    """Return the PSNR over pixels with alpha of at least 0.5, on the worse of a black and a white background."""
    errors = []
    for camera in cameras:
        image = render(original, camera)
        difference = (render(copy, camera) - image)[image[..., 3] >= 0.5]
        errors.append([np.mean(difference[:, :3] ** 2), np.mean((difference[:, :3] - difference[:, 3:]) ** 2)])
    return float(-10 * np.log10(np.mean(errors, axis=0).max()))
