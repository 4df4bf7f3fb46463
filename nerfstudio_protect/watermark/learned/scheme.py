"""The learned scheme as an implementation of `Scheme`."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from nerfstudio_protect.errors import EmbeddingError, InvalidArgumentError
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.learned import image_codec
from nerfstudio_protect.watermark.learned.embedding import embed_message
from nerfstudio_protect.watermark.learned.keying import derive_phases, unwhiten_message, whiten_payload
from nerfstudio_protect.watermark.learned.networks import Phases
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE
from nerfstudio_protect.watermark.learned.search import SceneSearch
from nerfstudio_protect.watermark.learned.weights import DEFAULT_WEIGHTS_PATH, load_networks
from nerfstudio_protect.watermark.ledger import compute_sha256
from nerfstudio_protect.watermark.matches import Match, compute_bounds
from nerfstudio_protect.watermark.refinement.reference_scene import map_lod_levels
from nerfstudio_protect.watermark.schemes import Capabilities, MarkResult
from nerfstudio_protect.watermark.significance import MAX_FALSE_POSITIVE_RATE

MIN_GAUSSIAN_COUNT = 256
PATCH_SPACING = PATCH_SIZE // 4
"""Number of rows in Morton order between the centers of the patches that a search decodes."""


class LearnedScheme:
    """NGS-Marker's scheme, which embeds a short payload and optionally an image.

    Args:
        weights: File from `ns-protect learn`. The default is the packaged compact networks.
        image: Image to embed in addition to the payload.

    Raises:
        ProtectError: `weights` or `image` is unreadable, or the networks are too small to store an image.
    """

    def __init__(self, weights: str | Path | None = None, image: str | Path | None = None) -> None:
        self.image = None if image is None else image_codec.load_message_image(Path(image))
        self.weights = None if weights is None else Path(weights)
        self.networks = load_networks(self.weights)
        self.bits, feature_count = self.networks.design.bits, self.networks.design.waves
        self.name = f"learned {compute_sha256([self.weights or DEFAULT_WEIGHTS_PATH])}"
        self.capabilities = Capabilities(
            has_weak_p_values=True,
            reads_images=feature_count >= image_codec.CODE_LENGTH,
            supports_render_mark=False,
            uses_torch=True,
        )
        self.message = None
        if self.image is not None:
            if not self.capabilities.reads_images:
                raise InvalidArgumentError(f"an image requires waves >= {image_codec.CODE_LENGTH}, got {feature_count}")
            # The payload is derived from this text, so it is part of the stored format.
            self.message = f"the picture {hashlib.sha256(self.image.tobytes()).hexdigest()[:12]}"

    def get_phases(self, key: Key) -> Phases:
        """Return the phases of `key` on the device of the networks."""
        return derive_phases(key, self.networks.design.waves).to(self.networks.device)

    def mark_splats(self, splats: Splats, key: Key, payload: int) -> MarkResult:
        """Return `splats` with the watermark of `payload`, or raise EmbeddingError if it has too few Gaussians."""
        if (finite_row_count := int(splats.get_finite_mask().sum())) < MIN_GAUSSIAN_COUNT:
            raise EmbeddingError(
                f"the learned scheme needs at least {MIN_GAUSSIAN_COUNT} Gaussians, got {finite_row_count}"
            )
        phases, message = self.get_phases(key), whiten_payload(key, payload, self.bits)
        code = None if self.image is None else torch.from_numpy(image_codec.encode_image(self.image, key)).to(phases)
        extractor = self.networks.extractor
        return MarkResult(map_lod_levels(splats, lambda level: embed_message(level, extractor, phases, message, code)))

    def find_marks(
        self, splats: Splats, known: Mapping[Key, Payloads], false_positive_rate: float = MAX_FALSE_POSITIVE_RATE
    ) -> list[Match]:
        """Return the matches for the keys in `known`, in order of increasing p-value.

        `false_positive_rate` is not used: detection applies the threshold that is stored with the weights.
        """
        return self._search_patches(splats, known, PATCH_SPACING)

    def find_expected_mark(self, splats: Splats, key: Key, payload: int) -> list[Match]:
        """Return the matches in a scene that is expected to be marked throughout, from a sample of its patches."""
        return self._search_patches(splats, {key: [payload]}, max(PATCH_SPACING, len(splats) // 16))

    def _search_patches(self, splats: Splats, known: Mapping[Key, Payloads], patch_spacing: int) -> list[Match]:
        if splats.get_finite_mask().sum() < MIN_GAUSSIAN_COUNT:
            return []
        search, matches = SceneSearch(splats, self.networks, patch_spacing), []
        for key, payloads in known.items():
            decodings, known_payloads = list(search.decode_messages(self.get_phases(key))), set(map(int, payloads))
            for decoding in decodings:
                payload = unwhiten_message(key, decoding.message)
                # Whitening is independent of the phases, so a spuriously decoded message is a uniform random payload.
                test_count = len(known) * len(known_payloads) * len(decodings)
                p_value = min(1, test_count / 2**self.bits) if payload in known_payloads else 1
                image = image_codec.decode_image(decoding.image_code, key) if self.capabilities.reads_images else None
                matches.append(
                    Match(
                        key,
                        payload,
                        math.log10(p_value),
                        decoding.rows,
                        compute_bounds(splats, decoding.rows),
                        exact=True,
                        bits=self.bits,
                        bit_accuracy=decoding.bit_accuracy,
                        image=image,
                    )
                )
        return sorted(matches, key=lambda match: (match.log10_p, -len(match.rows)))
