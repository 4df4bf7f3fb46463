"""Parsing of untrusted JSON in bounded memory."""

import codecs
from typing import Any

import msgspec
import numpy as np

from nerfstudio_protect.splats.formats.limits import MAX_JSON_VALUES, check_count


def parse_json(text: bytes | memoryview) -> Any:
    """Parse `text`, or raise UnreadableFileError if it has more than MAX_JSON_VALUES values."""
    characters = np.frombuffer(text, np.uint8)
    check_count("JSON values", sum(int(np.count_nonzero(characters == code)) for code in b",[{"), MAX_JSON_VALUES)
    return msgspec.json.decode(text[len(codecs.BOM_UTF8) :] if text[:3] == codecs.BOM_UTF8 else text)
