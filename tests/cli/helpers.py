"""Helpers for the tests of verify and claim."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

import numpy as np

from nerfstudio_protect.cli import main


def run_command(*arguments):
    """Run ns-protect in this process, and return its exit status, stdout and stderr."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        exit_status = main([str(argument) for argument in arguments])
    return exit_status, stdout.getvalue(), stderr.getvalue()


def verify_json(*arguments):
    """Run verify on one suspect, check that the exit status agrees with the JSON, and return the JSON."""
    exit_status, stdout, stderr = run_command("verify", *arguments, "--json")
    assert stdout, stderr
    result = json.loads(stdout)
    assert exit_status == (2 if "error" in result else 0 if result["matches"] else 1)
    assert result.get("found", False) == (exit_status == 0)
    return result


def get_buyers(result):
    """Return the message and the layer of each match in the JSON `result`."""
    return [(match["message"], match["layer"]) for match in result["matches"]]


def erase_native_layer(splats):
    """Return `splats` with nearly the same appearance and new carriers, as retraining would leave it."""
    rng = np.random.default_rng(0)
    log_scales = rng.permuted(splats.log_scales, axis=0)
    sh_dc = splats.sh_dc + rng.normal(0, 0.03, splats.sh_dc.shape).astype(np.float32)
    return replace(splats, log_scales=log_scales, sh_dc=sh_dc, source=None)
