from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.errors import ProtectError, escape_control_characters


def test_control_characters_are_escaped_and_other_text_is_preserved():
    assert str(ProtectError("Zoë\u3000\x1b[2J\n\u202e.ply")) == "Zoë\u3000\\x1b[2J\\n\\u202e.ply"


@given(st.text(st.characters()))
def test_escaped_text_is_one_encodable_line(text):
    escaped_text = escape_control_characters(text)
    assert len(escaped_text.splitlines()) <= 1
    assert escaped_text.encode().decode() == escape_control_characters(escaped_text)
