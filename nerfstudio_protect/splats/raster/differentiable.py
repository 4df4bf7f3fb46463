"""Differentiable rasterization of torch tensors on any device."""

import functools
import importlib
import logging
from typing import Any, NamedTuple

import gsplat
import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.cpu import Frame
from nerfstudio_protect.splats.raster.spherical_harmonics import MAX_SH_DEGREE
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics

logger = logging.getLogger(__name__)


class Rendering(NamedTuple):
    rgba: Float[Tensor, "height width 4"]
    """Premultiplied by alpha, and not clamped."""
    depth: Float[Tensor, "height width 1"]
    """Premultiplied by alpha."""
    info: dict[str, Any]
    """The metadata that gsplat's densification strategies read."""


def rasterise(
    gaussians: Gaussians[Tensor],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Intrinsics,
    sh_degree: int = MAX_SH_DEGREE,
    antialiased: bool = False,
) -> Rendering:
    """Render Gaussians differentiably: with gsplat on CUDA, and with the CPU kernels otherwise.

    Args:
        gaussians: The scene. Its device is also the device of the result.
        world_to_camera: Camera pose in OpenCV axes.
        intrinsics: Pinhole intrinsics and image size.
        sh_degree: Highest SH band to evaluate.
        antialiased: Whether to compensate opacities for the low-pass filter.

    Returns:
        The image, the depth map and the metadata for densification.

    Raises:
        ValueError: The arrays of `gaussians` have inconsistent shapes.
    """
    backend = _rasterize_with_gsplat if gaussians.means.is_cuda and _load_gsplat_kernels() else _rasterize_on_cpu
    return backend(gaussians, world_to_camera, intrinsics, min(sh_degree, gaussians.sh_degree), antialiased)


@functools.cache
def _load_gsplat_kernels() -> bool:
    """Import gsplat's CUDA extension, which compiles on first use, and return whether it is available."""
    try:
        if importlib.import_module("gsplat.cuda._backend")._C is not None:
            return True
        cause = "nvcc is not on PATH"
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
    logger.warning(
        "gsplat cannot compile its CUDA kernels (%s), so splats are rasterized on the CPU. "
        "For the faster GPU rasterizer, install CUDA Toolkit %s and put its nvcc on PATH.",
        cause,
        torch.version.cuda,
    )
    return False


def _rasterize_with_gsplat(
    gaussians: Gaussians[Tensor],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Intrinsics,
    sh_degree: int,
    antialiased: bool,
) -> Rendering:
    camera_matrix = gaussians.means.new_tensor(
        [[intrinsics.fx, 0, intrinsics.cx], [0, intrinsics.fy, intrinsics.cy], [0, 0, 1]]
    )
    colors, alphas, info = gsplat.rasterization(
        means=gaussians.means,
        quats=gaussians.quats,
        scales=gaussians.log_scales.exp(),
        opacities=gaussians.opacity_logits.sigmoid(),
        colors=torch.cat([gaussians.sh_dc[:, None], gaussians.sh_rest], dim=1),
        viewmats=world_to_camera.to(camera_matrix)[None],
        Ks=camera_matrix[None],
        width=intrinsics.width,
        height=intrinsics.height,
        near_plane=intrinsics.near,
        sh_degree=sh_degree,
        packed=False,
        render_mode="RGB+D",
        absgrad=True,
        rasterize_mode="antialiased" if antialiased else "classic",
    )
    return Rendering(torch.cat([colors[0, ..., :3], alphas[0]], dim=-1), colors[0, ..., 3:], info)


def _rasterize_on_cpu(
    gaussians: Gaussians[Tensor],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Intrinsics,
    sh_degree: int,
    antialiased: bool,
) -> Rendering:
    arrays = gaussians.map(lambda tensor: tensor.numpy(force=True))
    frame = Frame(arrays, world_to_camera.numpy(force=True), intrinsics, sh_degree, antialiased)
    footprints = torch.from_numpy(frame.footprints).to(gaussians.means.device)[None]
    means2d = footprints[..., :2].requires_grad_(gaussians.means.requires_grad)
    image = _FrameFunction.apply(frame, means2d, world_to_camera, *gaussians).to(gaussians.means.device)
    info = {"means2d": means2d, "radii": footprints[..., layout.RADIUS].int(), "gaussian_ids": None, "n_cameras": 1}
    return Rendering(image[..., :4], image[..., 4:], info | {"width": intrinsics.width, "height": intrinsics.height})


class _FrameFunction(torch.autograd.Function):
    """Connects a rendered `Frame` to the autograd graph of its input tensors."""

    @staticmethod
    def forward(context: Any, frame: Frame, means2d: Tensor, *inputs: Tensor) -> Float[Tensor, "height width 5"]:
        image = torch.from_numpy(frame.image)
        context.frame, context.means2d = frame, means2d
        # The frame shares their memory, so autograd must detect in-place changes before the backward pass.
        context.save_for_backward(image, *inputs)
        return image

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, d_image: Float[Tensor, "height width 5"]) -> tuple[Tensor | None, ...]:
        _, *inputs = context.saved_tensors
        gradients, d_pose, d_footprints = context.frame.backward(d_image.numpy())
        d_screen = torch.from_numpy(d_footprints).to(context.means2d.device)[None]
        context.means2d.absgrad = d_screen[..., layout.ABS_GRADIENT : layout.ABS_GRADIENT + 2]
        gradients_and_inputs = zip((d_pose, *gradients), inputs, strict=True)
        return (
            None,
            d_screen[..., :2],
            *(torch.from_numpy(gradient).to(tensor) for gradient, tensor in gradients_and_inputs),
        )
