"""2D object detectors."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from nerfstudio_protect.aegis.targets import Classifier, ModelOutput, ModelOutputs

NO_DETECTION = "nothing"


class ObjectDetector(Classifier):
    """A network that returns, for each class, the log-odds of its most confident detection.

    It is correct on a view if it detects the ground-truth class anywhere with a score above 0.5, whatever else it
    detects.
    """

    family = "2D detector"
    is_slow = True

    def margin(self, output: ModelOutput, clean_output: ModelOutput, /) -> Float[Tensor, ""]:
        return output.where(self._get_identifying_classes(clean_output), -torch.inf).amax()

    def compute_task_losses(self, outputs: ModelOutputs, clean_outputs: ModelOutputs) -> Float[Tensor, " batch"]:
        return nn.functional.softplus(-self.compute_margins(outputs, clean_outputs))

    def get_answer(self, output: ModelOutput) -> str:
        return super().get_answer(output) if output.max() > 0 else NO_DETECTION

    def is_top_k_correct(self, output: ModelOutput, clean_output: ModelOutput, k: int = 1) -> bool:
        return bool(output[self._is_correct].max() > 0)

    def is_exact_match(self, output: ModelOutput, clean_output: ModelOutput) -> bool:
        return bool(output[self._label_indices].max() > 0)

    def _compute_probabilities(self, logits: Float[Tensor, "views classes"]) -> Float[Tensor, "views classes"]:
        return logits.sigmoid()
