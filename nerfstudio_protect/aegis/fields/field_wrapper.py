"""Interception of `Field.forward`, which transforms the outputs of any nerfstudio model's fields.

Forward hooks never fire on fields, because nerfstudio's models call `forward` directly.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from jaxtyping import Float
from nerfstudio.cameras.rays import RayBundle, RaySamples
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.fields.base_field import Field
from nerfstudio.models.base_model import Model
from torch import Tensor, nn

from nerfstudio_protect.errors import RunError

Color = Float[Tensor, "*samples 3"]
Density = Float[Tensor, "*samples 1"]
FieldTransform = Callable[[RaySamples, Color, Density], tuple[Color, Density]]
"""Maps a field's dense or packed samples, colors and densities to the colors and densities to render."""

NO_FIELD_MESSAGE = "the model is unsupported: its colors are not outputs of the forward method of a nerfstudio Field"


class FieldWrapper:
    """Applies a `FieldTransform` to the outputs of every field of a model. The fields receive no gradient."""

    def __init__(self, model: nn.Module, default: FieldTransform | None) -> None:
        """Wrap the fields of `model`. `default` applies outside any `use_transform` block."""
        self._transform: ContextVar[FieldTransform | None] = ContextVar("transform", default=default)
        for field in find_fields(model):
            _intercept_forward(field, self._forward)

    @contextmanager
    def use_transform(self, transform: FieldTransform | None) -> Iterator[None]:
        """Apply `transform` instead of the default, in the current thread only. None gives the original outputs."""
        token = self._transform.set(transform)
        try:
            yield
        finally:
            self._transform.reset(token)

    def _forward(self, forward: Callable, ray_samples: RaySamples, *args: object, **kwargs: object) -> dict:
        with torch.no_grad():
            outputs = forward(ray_samples, *args, **kwargs)
        transform = self._transform.get()
        if transform is None or FieldHeadNames.RGB not in outputs:
            return outputs
        clean_color, clean_density = (value.detach() for value in get_color_and_density(outputs, ray_samples))
        color, density = transform(ray_samples, clean_color, clean_density)
        if FieldHeadNames.ALPHA in outputs:
            lengths = _get_interval_lengths(ray_samples)
            alpha_delta = torch.exp(-clean_density * lengths) - torch.exp(-density * lengths)
            outputs[FieldHeadNames.ALPHA] = (outputs[FieldHeadNames.ALPHA].detach() + alpha_delta).clamp(0, 1)
        elif FieldHeadNames.DENSITY in outputs:
            outputs[FieldHeadNames.DENSITY] = density
        return outputs | {FieldHeadNames.RGB: color}


def find_fields(model: nn.Module) -> list[Field]:
    """Return all submodules of `model` that are nerfstudio fields."""
    return [module for module in model.modules() if isinstance(module, Field)]


@torch.no_grad()
def find_output_field(model: Model) -> Field:
    """Return the last field whose `forward` runs when `model` renders a ray.

    Raises:
        RunError: `model` calls no field's `forward`.
    """
    called_fields: list[Field] = []

    def record_call(field: Field, forward: Callable, *args: object, **kwargs: object) -> dict:
        called_fields.append(field)
        return forward(*args, **kwargs)

    directions = torch.eye(3, device=model.device)
    ones = torch.ones_like(directions[:, :1])
    origins = ones * model.scene_box.get_center().to(ones)
    rays = RayBundle(origins, directions, ones * 1e-6, ones.long() - 1, times=ones - 1)
    rays.metadata["directions_norm"] = ones
    with ExitStack() as stack:
        for field in find_fields(model):
            stack.callback(_intercept_forward(field, functools.partial(record_call, field)))
        model(rays)
    if not called_fields:
        raise RunError(NO_FIELD_MESSAGE)
    return called_fields[-1]


def get_color_and_density(outputs: dict, samples: RaySamples) -> tuple[Color, Density]:
    """Extract color and density from a field's `outputs`. An SDF field's alpha is converted to a density."""
    color = outputs[FieldHeadNames.RGB]
    if FieldHeadNames.ALPHA in outputs:
        optical_depth = -torch.log1p(-outputs[FieldHeadNames.ALPHA].clamp(max=1 - 1e-6))
        return color, optical_depth / _get_interval_lengths(samples)
    return color, outputs.get(FieldHeadNames.DENSITY, torch.zeros_like(color[..., :1]))


def _intercept_forward(field: Field, interceptor: Callable) -> Callable[[], None]:
    """Route `field.forward(...)` to `interceptor(previous_forward, ...)`, and return a function that reverts this."""
    previous_forward = field.forward
    vars(field)["forward"] = functools.partial(interceptor, previous_forward)
    return functools.partial(vars(field).update, forward=previous_forward)


def _get_interval_lengths(samples: RaySamples) -> Float[Tensor, "*samples 1"]:
    assert samples.deltas is not None
    return samples.deltas.clamp(min=1e-10)
