"""Vision-language models, which are asked to name the object in a view."""

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.aegis.rays import ImageBatch, ImageFloat
from nerfstudio_protect.aegis.targets import Classifier, ModelOutputs, Target, split_label
from nerfstudio_protect.utils.device import enable_autocast

QUESTION = "What is the main object in this image? Answer with its name only."
TRAINING_ANSWER_PREFIX = " The main object is a"
"""Training continues this answer, so that the first token is a noun and not an article."""
MAX_ANSWER_TOKEN_COUNT = 12


class ModelResponse(NamedTuple):
    first_token_logits: Float[Tensor, " vocabulary"]
    text: str = ""
    """The greedy answer. Empty during training, which needs only `first_token_logits`."""


class VisionLanguageModel(Target):
    """A transformers image-text-to-text model. It is correct if its answer to `QUESTION` contains the label."""

    family = "vision-language model"
    is_open_vocabulary = True
    is_slow = True

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        self.name, self.model, self.processor = name, model.eval().requires_grad_(False), processor
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        self.prompt = processor.apply_chat_template(messages, add_generation_prompt=True)

    def read(self, image: ImageFloat, /) -> ModelResponse:
        inputs = self._create_inputs(image, self.prompt + TRAINING_ANSWER_PREFIX)
        return ModelResponse(self.model.to(image.device)(**inputs).logits[0, -1].float())

    def predict(self, images: ImageBatch, low_precision: bool = False) -> ModelOutputs:
        if not low_precision:
            return [self._generate_response(image) for image in images]
        with enable_autocast(images.device):
            return super().predict(images)

    def margin(self, output: ModelResponse, clean_output: ModelResponse, /) -> Float[Tensor, ""]:
        """Return the log-odds that the answer starts as the clean answer or the label does."""
        logits = output.first_token_logits
        mask = self._is_label_token.index_fill(0, clean_output.first_token_logits.argmax()[None], True)
        return logits.where(mask, -torch.inf).logsumexp(dim=0) - logits.where(~mask, -torch.inf).logsumexp(dim=0)

    def fit_ground_truth(self, clean_outputs: Any, label: str | None) -> None:
        answer_counts = Counter(self.get_answer(output) for output in clean_outputs).most_common()
        modal_answer, max_count = answer_counts[0]
        self._label_names = [modal_answer] if label is None else split_label(label)
        self._synonyms = []
        if _contains_name(modal_answer, self._label_names):
            min_count = Classifier.synonym_probability_ratio * max_count
            self._synonyms = [answer for answer, count in answer_counts if count >= min_count]
        label_variants = [
            space + text for name in self._label_names if name for text in (name, name.title()) for space in ("", " ")
        ]
        token_ids = [self.processor.tokenizer.encode(text, add_special_tokens=False)[0] for text in label_variants]
        self._is_label_token = torch.zeros_like(clean_outputs[0].first_token_logits, dtype=torch.bool)
        self._is_label_token[token_ids] = True

    def get_ground_truth(self) -> str:
        return self._label_names[0]

    def get_answer(self, output: ModelResponse) -> str:
        return re.sub(r"^(an?|the) |\.$", "", output.text.strip().casefold())

    def is_top_k_correct(self, output: ModelResponse, clean_output: ModelResponse, k: int = 1) -> bool:
        return _contains_name(self.get_answer(output), self._label_names + self._synonyms)

    def is_exact_match(self, output: ModelResponse, clean_output: ModelResponse) -> bool:
        return _contains_name(self.get_answer(output), self._label_names)

    def _create_inputs(self, image: ImageFloat, prompt: str) -> Any:
        options = {"do_rescale": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        return self.processor(text=prompt, images=[image.permute(2, 0, 1)], **options).to(image.device)

    def _generate_response(self, image: ImageFloat) -> ModelResponse:
        result = self.model.to(image.device).generate(
            **self._create_inputs(image, self.prompt),
            max_new_tokens=MAX_ANSWER_TOKEN_COUNT,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        text = self.processor.decode(result.sequences[0, -len(result.logits) :], skip_special_tokens=True)
        return ModelResponse(result.logits[0][0].float(), text)


def _contains_name(answer: str, names: list[str]) -> bool:
    """Return whether `answer` contains the last word, which is the head noun, of one of `names`, or its plural."""
    head_nouns = [words[-1] for name in names if (words := re.findall(r"\w+", name))]
    return any(re.search(rf"\b{noun}(e?s)?\b", answer) for noun in head_nouns)
