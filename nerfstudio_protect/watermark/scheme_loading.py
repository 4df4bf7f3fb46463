"""Constructing the schemes that a ledger lists."""

from nerfstudio_protect.errors import ModelLoadError
from nerfstudio_protect.watermark.ledger import SchemeRecord
from nerfstudio_protect.watermark.schemes import KEYED, Scheme

FORMAT_1_LEARNED_NAME = "learned"
"""Format 1 did not record the weights, so its learned entries are searched for with the shipped ones."""


def load_scheme(record: SchemeRecord) -> Scheme:
    """Construct the scheme that detects the marks of `record`. Only the learned scheme imports torch.

    Args:
        record: An item of `Ledger.get_schemes`.

    Returns:
        The scheme.

    Raises:
        ProtectError: The weights are missing, or differ from those that the copies were marked with.
    """
    if record.name == KEYED.name:
        return KEYED
    from nerfstudio_protect.watermark.learned.scheme import LearnedScheme

    scheme = LearnedScheme(record.weights)
    if record.bits != scheme.bits or record.name not in (scheme.name, FORMAT_1_LEARNED_NAME):
        raise ModelLoadError(
            f'the ledger lists the {record.bits}-bit scheme "{record.name}", which {record.weights or "the default"} '
            "does not match; pass its weights with --weights"
        )
    return scheme
