"""Finds a draft model's files, and compares its tokens with those of the model that it serves."""

from collections.abc import Mapping
from pathlib import Path

from kvmesh.cluster.config.serve import GroupSettings
from kvmesh.cluster.model_files.tokenizer_files import read_tokenizer


def draft_settings(config: GroupSettings) -> GroupSettings:
    """The group's settings, with the draft model in place of all that describes the served one."""
    asked = config.speculative_config
    assert asked is not None and asked.model is not None
    unset = dict.fromkeys(["tokenizer", "served_model_name", "max_model_len", "speculative_config"])
    own = {"model": asked.model, "revision": asked.revision, "hf_overrides": {}}
    return config.model_copy(update=unset | own)


def token_names(folder: Path) -> dict[int, str] | None:
    """The token of each id; None if the folder has no tokenizer."""
    files = read_tokenizer(folder)
    return {number: name for name, number in files.backend.get_vocab().items()} if files else None


def first_difference(ours: Mapping[int, str], theirs: Mapping[int, str]) -> str | None:
    """In words; None if they are the same."""
    differing = [n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n)]
    if not differing:
        return None
    first = min(differing)
    one, other = (f"{each[first]!r:.40}" if first in each else "unused" for each in (ours, theirs))
    return f"{len(differing)} id(s) differ, such as {first}, which is {one} and not {other}"
