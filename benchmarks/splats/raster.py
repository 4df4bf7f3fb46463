"""Times the CPU rasterizer against the torch reference: python -m benchmarks.splats.raster

The scene is the sample scene with SH degree 3, at 512 by 512 pixels. With CUDA, gsplat is also timed and compared with
the CPU result. Delete the output directory to measure again.
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import format_table, load_or_measure
from nerfstudio_protect.demo.sample_scene import generate_sample_cameras, generate_sample_splats
from nerfstudio_protect.splats.raster import twin
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.render import to_render_arrays

CAMERA = generate_sample_cameras(3, 512)[1]


def time_backend(function, arrays, device, repeat_count, clock):
    """Return the median forward and backward milliseconds after warm-up, the image, and the means' gradient."""
    gaussians = arrays.map(lambda array: torch.tensor(array, device=device, requires_grad=True))
    pose = torch.tensor(CAMERA.world_to_camera(), dtype=torch.float32, device=device)
    weights = torch.randn(512, 512, 4, generator=torch.Generator().manual_seed(0))
    times = []
    for _ in range(repeat_count):
        start_time = clock()
        image = function(gaussians, pose, CAMERA.intrinsics).rgba.cpu()
        forward_end_time = clock()
        gradient = torch.autograd.grad(image, list(gaussians), weights)[0].cpu()
        times.append((forward_end_time - start_time, clock() - forward_end_time))
    return (1000 * np.median(times[1:] or times, axis=0)).tolist(), image.detach(), gradient


def measure_backends(gaussian_count, clock, rng):
    splats = generate_sample_splats(gaussian_count)
    sh_rest = 0.01 * rng.standard_normal((len(splats), 15, 3), np.float32)
    arrays = to_render_arrays(replace(splats, sh_rest=sh_rest), np.zeros(3))
    numba_times, image, gradient = time_backend(rasterise, arrays, "cpu", 8, clock)
    rows = [["numba", *numba_times, 0, 0]]
    other_backends = [("torch reference", twin.rasterise, "cpu", 1 if gaussian_count > 10_000 else 3)]
    for name, *backend in other_backends + [("gsplat", rasterise, "cuda", 8)] * torch.cuda.is_available():
        times, other_image, other_gradient = time_backend(backend[0], arrays, *backend[1:], clock)
        errors = (other_image - image).abs().mean(), (other_gradient - gradient).norm() / gradient.norm()
        rows.append([name, *times, *map(float, errors)])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results/raster"))
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time instead of wall time")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    rows = []
    for gaussian_count in (10_000, 100_000, 1_000_000):
        for name, forward_ms, backward_ms, *errors in load_or_measure(
            arguments.output, str(gaussian_count), partial(measure_backends, gaussian_count, clock)
        ):
            differences = (f"{error:.0e}" if error else "" for error in errors)
            rows.append((f"{gaussian_count:,}", name, f"{forward_ms:,.1f}", f"{backward_ms:,.1f}", *differences))
    print(
        format_table(
            ("Gaussians", "Backend", "Forward, ms", "Backward, ms", "Pixel difference", "Gradient difference"), rows
        )
    )


if __name__ == "__main__":
    main()
