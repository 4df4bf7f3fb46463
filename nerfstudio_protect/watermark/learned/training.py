"""Joint training of the injector and the extractor, through rendering and the paper's distortions."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.errors import InvalidArgumentError, UnreadableFileError
from nerfstudio_protect.splats.attacks import find_nearest_rows
from nerfstudio_protect.splats.formats import read_splats, stored_files
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.learned.calibration import calibrate_threshold
from nerfstudio_protect.watermark.learned.design import Design
from nerfstudio_protect.watermark.learned.patches import distort_patch, sample_phases, to_patch_tensors
from nerfstudio_protect.watermark.learned.text_encoder import TextEncoder
from nerfstudio_protect.watermark.learned.weights import Networks, save_networks

MESSAGE_COUNT = 1024
"""Number of random messages that CLIP encodes once, before training."""
STEPS_PER_CHECKPOINT = 100
WARMUP_STEPS = 50


def train_networks(scenes: Sequence[Path], output: Path, design: Design, overwrite: bool = False) -> Networks:
    """Train on the unmarked splat files `scenes` and write `output`. Training resumes from OUTPUT.checkpoint."""
    inputs = [file for scene in scenes for file in stored_files(scene)]
    validate_output_path(output, inputs, overwrite=overwrite)
    training_splats = [splats.take(splats.get_finite_mask()) for splats in map(read_splats, scenes)]
    if small_scenes := [
        scene for scene, splats in zip(scenes, training_splats, strict=True) if len(splats) < design.patch
    ]:
        raise InvalidArgumentError(
            f"{small_scenes[0]} has fewer Gaussians than the {design.patch:,} of a training patch"
        )
    torch.manual_seed(0)
    networks = Networks(design).to(get_default_device())
    messages = torch.rand(MESSAGE_COUNT, design.bits) < 0.5
    optimizer = torch.optim.Adam(networks.parameters(), design.learning_rate)
    checkpoint_path = output.with_name(f"{output.name}.checkpoint")
    start_step = _load_checkpoint(checkpoint_path, networks, optimizer) if checkpoint_path.exists() else 0
    scheduler = create_lr_scheduler(optimizer, design.steps, WARMUP_STEPS, start_step=start_step)
    text_encoder = TextEncoder(networks.device)
    texts = torch.cat([text_encoder(batch) for batch in track_progress(messages.split(64), "Encoding messages")])
    if not start_step:
        networks.injector.fit_text_whitening(texts)

    for step in track_progress(range(start_step, design.steps), "Training"):
        rng = np.random.default_rng(step)
        optimizer.zero_grad()
        for index in rng.integers(MESSAGE_COUNT, size=design.batch):
            scene = training_splats[int(rng.integers(len(training_splats)))]
            patch = scene.take(find_nearest_rows(scene, int(rng.integers(len(scene))), design.patch))
            (
                torch.stack(compute_losses(networks, patch, messages[index], texts[index], rng)).sum() / design.batch
            ).backward()
        torch.nn.utils.clip_grad_norm_(networks.parameters(), design.message_weight)
        optimizer.step()
        scheduler.step()
        if (step + 1) % STEPS_PER_CHECKPOINT == 0:
            state = {"design": asdict(design), "step": step + 1}
            with atomic_write(checkpoint_path, overwrite=True) as temp_path:
                torch.save(state | {"networks": networks.state_dict(), "optimiser": optimizer.state_dict()}, temp_path)

    networks.calibration = calibrate_threshold(networks, training_splats)
    with atomic_write(output, inputs, overwrite=overwrite) as temp_path:
        save_networks(networks, temp_path)
    checkpoint_path.unlink(missing_ok=True)
    return networks


def compute_losses(
    networks: Networks,
    patch: Splats,
    message: Bool[Tensor, " bits"],
    text: Float[Tensor, "bits 512"],
    rng: np.random.Generator,
) -> tuple[Float[Tensor, ""], ...]:
    """Return the paper's rendering loss and message loss, and a penalty on the logits of unmarked patches."""
    design, original = networks.design, to_patch_tensors(patch, networks.device)
    phases = sample_phases(design.waves, rng).to(networks.device)
    marked_gaussians = networks.injector(original, text, networks.extractor, phases)
    logits = networks.extractor(distort_patch(marked_gaussians, rng), phases)
    message_loss = functional.binary_cross_entropy_with_logits(logits, message.to(logits))
    unmarked_logit_loss = logits.new_zeros(())
    if rng.random() < 0.25:
        # Hard negatives: few distinct Gaussians make all tokens similar, as a watermark does.
        rows = torch.arange(len(patch)) % int(len(patch) ** rng.uniform(0, 1.5))
        unmarked_gaussians = Gaussians(original.means, *(tensor[rows] for tensor in list(original)[1:]))
        unmarked_logit_loss = 0.05 * networks.extractor(unmarked_gaussians, phases).square().mean()
    render_loss = _compute_render_loss(original, marked_gaussians, design.picture_size, rng)
    return render_loss, design.message_weight * message_loss, design.message_weight * unmarked_logit_loss


def _compute_render_loss(
    original: Gaussians[Tensor], marked_gaussians: Gaussians[Tensor], size: int, rng: np.random.Generator
) -> Float[Tensor, ""]:
    """Return the mean squared error over covered pixels, in a render from a random direction."""
    direction = rng.normal(size=3)
    distance = 2.4 * float(original.means.norm(dim=1).quantile(0.9)) + 1e-9
    camera = Camera.look_at(distance * direction / np.linalg.norm(direction), np.zeros(3), np.eye(3)[2], size)
    pose = torch.from_numpy(camera.world_to_camera()).to(original.means)
    original_image, marked_image = (
        rasterise(gaussians, pose, camera.intrinsics).rgba for gaussians in (original, marked_gaussians)
    )
    return (marked_image - original_image).square().sum() / (3 * original_image[..., 3].sum()).clamp(min=size)


def _load_checkpoint(checkpoint_path: Path, networks: Networks, optimizer: torch.optim.Optimizer) -> int:
    """Restore `networks` and `optimizer` from `checkpoint_path`, and return the next step."""
    try:
        state = torch.load(checkpoint_path, networks.device, weights_only=True)
    except (RuntimeError, UnpicklingError, EOFError) as error:
        raise UnreadableFileError(f"{checkpoint_path} is corrupt; delete it to restart training") from error
    if state["design"] != asdict(networks.design):
        raise InvalidArgumentError(
            f"{checkpoint_path} was written with another --preset or --bits; pass the same values or delete it"
        )
    networks.load_state_dict(state["networks"])
    optimizer.load_state_dict(state["optimiser"])
    return state["step"]
