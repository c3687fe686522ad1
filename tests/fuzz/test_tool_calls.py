"""Whatever a model writes is read without an error, and alike in any pieces."""

import random

import pytest

from kvmesh.router.text.reader import Kind
from tests.router.text.test_replies import CHATS, MAY_THINK, read, written
from tests.support.mutations import spliced

ARGUMENTS = {"note": 'a "b" \\ é', "count": -5, "urgent": True, "tags": ["a", {"b": [1.5, None]}]}
PIECES = [
    *"{}[]()<>\"'\\,:= \n\0é",
    "\\u12",
    "\\ud800",
    "\\N{",
    "1e999",
    "0x",
    "9" * 5000,
    "[" * 1500,
]
PIECES += ["<think>", "</think>", "None", "...", "**", "b'", '"""', "1j", "{1}", "-" * 1500]


@pytest.mark.parametrize("name", CHATS)
def test_a_mangled_call(name):
    form, chance, calls = CHATS[name].tool_format, random.Random(0), 0
    sound = "So: " * (name != "Harmony" and len(form.trigger) > 2)
    sound += written(name, ("note", ARGUMENTS), ("ping", {}))
    for text in spliced(sound, 300, [*PIECES, form.trigger, *form.markers]):
        rules = {"thinking": MAY_THINK} if chance.random() < 0.3 else {}
        cuts = sorted(chance.choices(range(len(text) + 1), k=20))
        whole = read([text], name, **rules)
        fragments = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(fragments, name, **rules) == whole, text
        kinds = [kind for kind, _ in whole]
        assert Kind.ARGUMENTS not in kinds[: [*kinds, Kind.CALL].index(Kind.CALL)], text
        assert all(piece.encode() for _, piece in whole), text
        calls += Kind.CALL in kinds
    assert calls > 50
