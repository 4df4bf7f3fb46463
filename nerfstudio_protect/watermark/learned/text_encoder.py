"""CLIP text embeddings of messages, on which the injector is conditioned."""

import open_clip
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from nerfstudio_protect.utils.hub import fetch_clip

CLIP_ARCHITECTURE, CLIP_WEIGHTS = "ViT-B-32-quickgelu", "openai"


class TextEncoder:
    """CLIP's frozen text encoder, applied to bit strings."""

    def __init__(self, device: torch.device) -> None:
        self.clip = fetch_clip(CLIP_ARCHITECTURE, CLIP_WEIGHTS)
        del self.clip.visual
        self.clip.to(device)
        self.tokenizer, self.device = open_clip.get_tokenizer(CLIP_ARCHITECTURE), device

    @torch.no_grad()
    def __call__(self, messages: Bool[Tensor, "messages bits"]) -> Float[Tensor, "messages bits 512"]:
        """Return the hidden state at each token of "True False True ...". The pooled output would lose single bits."""
        length = messages.shape[1] + 1
        tokens = self.tokenizer([" ".join(map(str, message)) for message in messages.tolist()])[:, :length]
        states = self.clip.token_embedding(tokens.to(self.device)) + self.clip.positional_embedding[:length]
        return self.clip.ln_final(self.clip.transformer(states, attn_mask=self.clip.attn_mask[:length, :length]))[:, 1:]
