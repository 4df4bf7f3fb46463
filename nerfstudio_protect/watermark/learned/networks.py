"""The extractor and the injector: point transformers over the tokens of a patch.

Both encode a Gaussian with learned Fourier features of its carriers, whose phases are derived from the key. They are
trained with random phases, so one public set of weights serves every key, and a wrong key decodes nothing. Module
attribute names are keys of the stored weights.
"""

import math
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.watermark.learned.design import Design
from nerfstudio_protect.watermark.learned.image_codec import CODE_LENGTH
from nerfstudio_protect.watermark.learned.patches import Tokenization, compute_carriers, tokenize_patch

Phases = Float[Tensor, " waves"]
TEXT_WIDTH = 512
"""Hidden size of CLIP ViT-B/32's text encoder."""
MESSAGE_TOKEN_COUNT = 4
INITIAL_FREQUENCIES = (8.0, 8.0, 12.0, 8.0, 8.0, 8.0)


class Attention(nn.Module):
    """Residual cross-attention from queries to a context, or self-attention if there is no context."""

    def __init__(self, design: Design, context: bool = False) -> None:
        super().__init__()
        self.heads, self.norm = design.heads, nn.LayerNorm(design.width)
        self.query, self.key, self.value, self.out = (nn.Linear(design.width, design.width) for _ in range(4))
        if context:
            nn.init.orthogonal_(self.value.weight)
            nn.init.orthogonal_(self.out.weight)

    def forward(
        self,
        queries: Float[Tensor, "n width"],
        context: Float[Tensor, "m width"] | None = None,
        bias: Float[Tensor, "heads n m"] | None = None,
    ) -> Float[Tensor, "n width"]:
        normalized_queries = self.norm(queries)
        context = normalized_queries if context is None else context
        parts = self.query(normalized_queries), self.key(context), self.value(context)
        query, key, value = (part.unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for part in parts)
        attention_output = functional.scaled_dot_product_attention(query, key, value, bias)
        return queries + self.out(attention_output[0].transpose(0, 1).flatten(1))


class FeedForward(nn.Module):
    """A residual MLP whose hidden size is `factor` times `width`."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        hidden_size = factor * width
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden_size), nn.GELU(), nn.Linear(hidden_size, width)
        )

    def forward(self, features: Float[Tensor, "n width"]) -> Float[Tensor, "n width"]:
        return features + self.layers(features)


class PointLayer(nn.Module):
    """Self-attention with a distance bias, followed in the injector by cross-attention to the message."""

    def __init__(self, design: Design, is_conditioned: bool) -> None:
        super().__init__()
        self.closeness = nn.Sequential(nn.Linear(1, 16), nn.GELU(), nn.Linear(16, design.heads))
        self.among, self.forward_layers = Attention(design), FeedForward(design.width, 4)
        self.to_message = Attention(design, context=True) if is_conditioned else None

    def forward(
        self,
        tokens: Float[Tensor, "tokens width"],
        tokenization: Tokenization,
        message: Float[Tensor, "words width"] | None = None,
    ) -> Float[Tensor, "tokens width"]:
        tokens = self.among(tokens, bias=self.closeness(tokenization.distances[..., None]).permute(2, 0, 1))
        return self.forward_layers(self.to_message(tokens, message) if self.to_message else tokens)


class Extractor(nn.Module):
    """Decodes the message bits of a patch."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.directions = nn.Parameter(torch.randn(6, design.waves))
        self.units = nn.Buffer(torch.tensor(INITIAL_FREQUENCIES)[:, None])
        self.embedding = nn.Linear(design.waves, design.width, bias=False)
        nn.init.orthogonal_(self.embedding.weight)
        self.layers = nn.ModuleList(PointLayer(design, is_conditioned=False) for _ in range(design.layers))
        self.head = FeedForward(design.width, 2)
        # The readout is fixed, because a trainable one collapses to zero for the bits that converge slowly.
        self.readout = nn.Buffer(nn.init.orthogonal_(torch.empty(design.width, design.bits), gain=2.0))

    @property
    def frequencies(self) -> Float[Tensor, "6 waves"]:
        return self.directions * self.units

    def compute_angles(self, carriers: Float[Tensor, "n 6"], phases: Phases) -> Float[Tensor, "n waves"]:
        """Return the argument of each Fourier feature for each row of `carriers`."""
        return torch.addmm(phases, carriers, self.frequencies)

    def embed_tokens(
        self, tokenization: Tokenization, features: Float[Tensor, "n waves"]
    ) -> Float[Tensor, "tokens width"]:
        """Pool cosine `features` into RMS-normalized tokens, so that a uniform scene gets no larger logits."""
        return self.embedding(
            functional.rms_norm(tokenization.pooling_matrix @ features, [self.design.waves], eps=1e-6)
        )

    def forward(self, gaussians: Gaussians[Tensor], phases: Phases) -> Float[Tensor, " bits"]:
        """Return the logit of each message bit."""
        return self.compute_logits(gaussians, phases)[1]

    def compute_logits(self, gaussians: Gaussians[Tensor], phases: Phases) -> Float[Tensor, "2 bits"]:
        """Return the logits before and after the transformer layers.

        The layers attenuate unmarked input, so embedding needs the first logits for a gradient at its start.
        """
        return self.decode_features(gaussians.means, self.compute_angles(compute_carriers(gaussians), phases).cos())

    def decode_features(
        self, means: Float[Tensor, "n 3"], features: Float[Tensor, "n waves"]
    ) -> Float[Tensor, "2 bits"]:
        """Return the result of `compute_logits` for points at `means` that have the cosine `features`."""
        tokenization = tokenize_patch(means, self.design.tokens)
        input_tokens = tokens = self.embed_tokens(tokenization, features)
        for layer in self.layers:
            tokens = layer(tokens, tokenization)
        return torch.stack([input_tokens.mean(dim=0), self.head(tokens.mean(dim=0))]) @ self.readout

    def compute_image_code(self, gaussians: Gaussians[Tensor], phases: Phases) -> Float[Tensor, " length"]:
        """Return the mean sine features, which are orthogonal to the cosine features that store the bits."""
        return self.compute_angles(compute_carriers(gaussians), phases).sin().mean(dim=0)[:CODE_LENGTH]


class Injector(nn.Module):
    """Perturbs each Gaussian along the gradient of a predicted combination of the extractor's Fourier features."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.text_mean = nn.Buffer(torch.zeros(design.bits * TEXT_WIDTH))
        self.text_axes = nn.Buffer(torch.zeros(design.bits * TEXT_WIDTH, 2 * design.bits))
        self.text = nn.Linear(2 * design.bits, MESSAGE_TOKEN_COUNT * design.width, bias=False)
        nn.init.orthogonal_(self.text.weight, gain=math.sqrt(MESSAGE_TOKEN_COUNT * design.width / design.bits))
        self.layers = nn.ModuleList(PointLayer(design, is_conditioned=True) for _ in range(design.layers))
        self.query = nn.Sequential(nn.Linear(7, design.width), nn.GELU())
        self.decoder = nn.ModuleList(Attention(design, context=True) for _ in range(design.decoder_layers))
        self.context_norm = nn.LayerNorm(design.width)
        self.gains = nn.Linear(design.width, 6)

    def fit_text_whitening(self, texts: Float[Tensor, "messages words 512"]) -> None:
        """Fit a PCA whitening to `texts`, because the bits are a small component of CLIP's hidden states."""
        self.text_mean.copy_(texts.flatten(1).mean(dim=0))
        _, singular_values, axes = torch.pca_lowrank(texts.flatten(1), q=self.text_axes.shape[1], niter=4)
        self.text_axes.copy_(axes / singular_values * math.sqrt(len(texts)))

    def forward(
        self, gaussians: Gaussians[Tensor], text: Float[Tensor, "words 512"], extractor: Extractor, phases: Phases
    ) -> Gaussians[Tensor]:
        """Return `gaussians` with the message of the CLIP states `text` embedded."""
        tokenization, carriers = tokenize_patch(gaussians.means, extractor.design.tokens), compute_carriers(gaussians)
        angles = extractor.compute_angles(carriers, phases)
        tokens = extractor.embed_tokens(tokenization, angles.cos())
        message = self.text((text.flatten() - self.text_mean) @ self.text_axes).view(MESSAGE_TOKEN_COUNT, -1)
        for layer in self.layers:
            tokens = layer(tokens, tokenization, message)

        axes, axis_indices = gaussians.log_scales.sort(dim=1, descending=True)
        sizes = (axes[:, :1] - axes[:, :1].median()).clamp(-5, 5)
        features = queries = self.query(torch.cat([carriers.clamp(-5, 5), sizes], dim=1))
        for attention in self.decoder:
            features = attention(features, self.context_norm(tokens))
        amplitudes = functional.rms_norm(features - queries, [features.shape[1]]) @ extractor.embedding.weight
        carrier_gradient = (amplitudes * angles.sin()) @ extractor.directions.T / -math.sqrt(angles.shape[1])
        d_max_mid, d_mid_min, _, *d_color = carrier_gradient.unbind(dim=1)
        gradients = torch.stack([d_max_mid, d_mid_min - d_max_mid, -d_mid_min, *d_color], dim=1)
        perturbation = 0.1 * functional.softplus(self.gains(queries)) * gradients
        log_scales = gaussians.log_scales.scatter_add(1, axis_indices, perturbation[:, :3])
        return replace(gaussians, log_scales=log_scales, sh_dc=gaussians.sh_dc + perturbation[:, 3:])
