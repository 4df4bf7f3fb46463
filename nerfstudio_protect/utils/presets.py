"""Presets: TOML files, packaged or user-written, that set fields of a dataclass."""

import math
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec

from nerfstudio_protect.errors import InvalidArgumentError


def list_presets(package: str) -> list[str]:
    """Return the sorted names of the TOML files in `package`."""
    names = (file.name for file in resources.files(package).iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def read_preset(preset: str, package: str, settings_class: type) -> dict[str, Any]:
    """Read and validate a preset.

    Args:
        preset: Name of a preset in `package`, or path of a TOML file.
        package: Dotted name of the package that contains the named presets.
        settings_class: Dataclass whose fields the preset may set.

    Returns:
        The value of each field that the preset sets.

    Raises:
        InvalidArgumentError: The preset does not exist, is not TOML, or has an unknown field or an invalid value.
    """
    names = list_presets(package)
    file = resources.files(package) / f"{preset}.toml" if preset in names else Path(preset)
    if not file.is_file():
        raise InvalidArgumentError(f"unknown preset {preset!r}; expected a TOML file or one of {', '.join(names)}")
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"preset {preset} is not TOML in UTF-8: {error}") from error
    field_types = get_type_hints(settings_class)
    for name, value in values.items():
        if name not in field_types:
            raise InvalidArgumentError(f"preset {preset} sets {name!r}, which is not one of {', '.join(field_types)}")
        message = f"preset {preset} cannot set {name} to {value!r}"
        try:
            values[name] = msgspec.convert(value, field_types[name])
        except msgspec.ValidationError as error:
            expected_description = " or ".join(map(repr, get_args(field_types[name]))) or field_types[name].__name__
            raise InvalidArgumentError(f"{message}; expected {expected_description}") from error
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise InvalidArgumentError(f"{message}; expected a finite, non-negative number")
    return values
