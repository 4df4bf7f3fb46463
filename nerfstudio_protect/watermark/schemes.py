"""The interface of a native watermarking scheme, and the default scheme."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE

READ_BACK_ROW_COUNT = 1 << 16


@dataclass(frozen=True)
class Capabilities:
    """Feature flags of a scheme."""

    has_weak_p_values: bool = False
    """The payload is too short for a match to reach `MAX_FALSE_POSITIVE_RATE`."""
    reads_images: bool = False
    """A match can contain an image that was embedded with the payload."""
    supports_render_mark: bool = False
    """The scheme can be refined against renders, and its payloads can be embedded as a render mark."""
    uses_torch: bool = False
    """One scene occupies all cores or the GPU, so scenes are processed one at a time by default."""


@dataclass(frozen=True)
class MarkResult:
    """A marked scene."""

    splats: Splats
    layers: tuple[str, ...] = ("native",)
    """The watermark layers that `splats` contains."""
    trial_detections: tuple[bool, ...] = ()
    """For a render mark: whether it was detected in each of several compressed renders from new views."""


class Scheme(Protocol):
    """A watermark in the parameters of the Gaussians."""

    name: str
    """Equal for schemes that detect the same marks. The ledger records it."""
    bits: int
    """Length of a payload."""
    message: str | None
    """The ledger's message for a mark whose content the scheme itself supplies, such as an image."""
    weights: Path | None
    """A user-supplied weights file that detection requires. The ledger records its path."""
    capabilities: Capabilities

    def mark_splats(self, splats: Splats, key: Key, payload: int) -> MarkResult:
        """Embed `payload` under `key`. Neither `splats` nor the scheme is modified."""

    def find_marks(
        self, splats: Splats, known: Mapping[Key, Payloads], false_positive_rate: float = MAX_FALSE_POSITIVE_RATE
    ) -> list[Match]:
        """Search for the marks of the keys in `known`, which maps each to its issued payloads. Strongest first."""

    def find_expected_mark(self, splats: Splats, key: Key, payload: int) -> list[Match]:
        """Search a sample of a scene that is expected to contain `payload` everywhere."""


class KeyedScheme:
    """The default scheme: a keyed lattice code and a spread-spectrum code."""

    name = "keyed"
    bits = 64
    message: str | None = None
    weights: Path | None = None
    capabilities = Capabilities(supports_render_mark=True)

    def mark_splats(self, splats: Splats, key: Key, payload: int) -> MarkResult:
        return MarkResult(mark_splats(splats, key, payload))

    def find_marks(
        self, splats: Splats, known: Mapping[Key, Payloads], false_positive_rate: float = MAX_FALSE_POSITIVE_RATE
    ) -> list[Match]:
        return find_marks(splats, known, false_positive_rate=false_positive_rate)

    def find_expected_mark(self, splats: Splats, key: Key, payload: int) -> list[Match]:
        sample = splats.take(slice(None, None, 1 + len(splats) // READ_BACK_ROW_COUNT))
        return find_marks(sample, {key: [payload]}, blind=False)


KEYED = KeyedScheme()


def confirm_mark(splats: Splats, key: Key, payload: int, name: str, scheme: Scheme = KEYED) -> Match:
    """Detect the mark in a scene that was just marked.

    Args:
        splats: The marked scene.
        key: The embedding key.
        payload: The expected payload.
        name: Name of the scene in the error message.
        scheme: The embedding scheme.

    Returns:
        The match for `payload`.

    Raises:
        EmbeddingError: `payload` is not the only payload that is detected.
    """
    matches = scheme.find_expected_mark(splats, key, payload)
    if [match.payload for match in matches] != [payload]:
        raise EmbeddingError(
            f"the mark could not be read back from {name}: its {len(splats):,} Gaussians are too few or too similar"
        )
    return matches[0]
