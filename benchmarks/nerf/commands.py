"""The training commands, run and timed as subprocesses."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import find_protected_run, get_data_directory


def get_base_run(scene):
    """Return the config.yml of the small upstream nerfacto run of `scene`."""
    return get_data_directory() / "outputs" / scene / "nerfacto/base/config.yml"


def run_timed(directory, program, *arguments, environment=None):
    """Run an installed `program` with its output in `directory`/log.txt, and return its wall and CPU time."""
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)} | (environment or {})
    start_time, start_cpu_time = time.monotonic(), sum(os.times()[2:4])
    with (directory / "log.txt").open("a") as log:
        subprocess.run(command, check=True, stdout=log, stderr=log, env=environment)
    return {"seconds": time.monotonic() - start_time, "cpu_seconds": sum(os.times()[2:4]) - start_cpu_time}


def protect_nerf(directory, base_run, steps=0, **options):
    """Run ns-train aegis-nerfacto with `options` as --pipeline options, and return its timing and its check.json."""
    arguments = ["--output-dir", directory, "--max-num-iterations", steps, "--pipeline.base-run", base_run]
    timing = run_timed(directory, "ns-train", "aegis-nerfacto", *arguments, *_format_options(options, "--pipeline."))
    return timing | json.loads(find_protected_run(directory).with_name("check.json").read_text())


def protect_splat(directory, source, **options):
    """Run ns-protect perturb with `options`, which writes `directory`/protected.ply, and return its timing."""
    arguments = [source, "-o", directory / "protected.ply", *_format_options(options, "--")]
    return run_timed(directory, "ns-protect", "perturb", *arguments)


def _format_options(options, prefix):
    for name, value in options.items():
        if value is not None:
            yield prefix + name.replace("_", "-")
            yield from value if isinstance(value, list | tuple) else [value]
