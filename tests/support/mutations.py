"""Seeded changes to a sound input. FUZZ_SCALE=100 tries a hundred times as many."""

import copy
import os
import random

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
_BYTES = [
    b"\0",
    b"\xff",
    b"\xff" * 8,
    b"\x80",
    b"-",
    b'"',
    b"\\",
    b"\n",
    b"\t",
    b"1e999",
    b"9" * 5000,
]
_BYTES += [b"[" * 3000, b'{"a":' * 3000, b"\x91" * 3000, b"\\ud800", b"&a ", b"*a", b"!!", b": "]
_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    2**31,
    2**64,
    10**400,
    0.5,
    -0.0,
    1e308,
    float("nan"),
    float("inf"),
]
_VALUES += [
    "",
    "x",
    "(",
    "re:(",
    "-:(",
    "a{99999999999}",
    "\ud800",
    "\0",
    "-1",
    "9" * 5000,
    "é" * 300,
]
_VALUES += [[], [0], [0, 0], [-1, -1], [None], ["("], [[]], {}, {"": 1}, {"(": 1}, {"a": {}}]


def spliced(data, count, pieces=_BYTES):
    """Bytes or text, each time with one to three stretches replaced, dropped or repeated."""
    chance = random.Random(len(data))
    for _ in range(count * SCALE):
        changed = data
        for _ in range(chance.choice([1, 1, 2, 3])):
            at, other = chance.randrange(len(changed) + 1), chance.randrange(len(data))
            options = [
                data[:0],
                chance.choice(pieces),
                data[other : other + chance.choice([1, 20])],
            ]
            if isinstance(data, bytes):
                options.append(chance.randbytes(1))
            end = at + chance.choice([0, 1, 1, 1, 1, 2, 8, 40, len(data)])
            changed = changed[:at] + chance.choice(options) + changed[end:]
        yield changed


def edited(tree, count, keys=()):
    """JSON's values, each time with one or two replaced, dropped, or added under one of `keys`."""
    chance = random.Random(repr(tree))
    for _ in range(count * SCALE):
        changed = copy.deepcopy(tree)
        for _ in range(chance.choice([1, 1, 2])):
            places = [*_places(changed)]
            if not places:
                break
            parent, key = chance.choice(places)
            donor, name = chance.choice(places)
            value = copy.deepcopy(donor[name] if chance.random() < 0.2 else chance.choice(_VALUES))
            if chance.random() < 0.15:
                del parent[key]
            elif keys and isinstance(parent, dict) and chance.random() < 0.4:
                parent[chance.choice(keys)] = value
            else:
                parent[key] = value
        yield changed


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def outcomes(read, inputs, refusal):
    """What was read of each input that was not refused. Any other error fails, with its input."""
    results, refused = [], 0
    for each in inputs:
        try:
            results.append(read(each))
        except refusal as error:
            refused += 1
            assert 0 < len(str(error)) < 2000, f"{each!r:.2000}"
        except BaseException as error:
            error.add_note(f"for {each!r:.2000}")
            raise
    assert refused, "every input was taken"
    return results
