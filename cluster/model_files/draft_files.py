"""Finds a draft model's files, and compares its tokens with those of the model that it serves."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.agreement import Agree
from kvmesh.cluster.model_files.checkpoint import pinned
from kvmesh.cluster.model_files.tokenizer_files import read_tokenizer


def draft_settings(config: GroupSettings) -> GroupSettings:
    """The group's settings, with the draft model in place of all that describes the served one."""
    asked = config.speculative_config
    assert asked is not None and asked.model is not None
    unset = dict.fromkeys(["tokenizer", "served_model_name", "max_model_len", "speculative_config"])
    own: dict[str, object] = {"model": asked.model, "revision": asked.revision, "hf_overrides": {}}
    whole = {"pipeline_parallel_size": 1, "enable_expert_parallel": False}
    return config.model_copy(update=unset | own | whole)


@contextmanager
def naming_draft() -> Iterator[None]:
    """A refusal would otherwise seem to be about the served model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"the draft model of --speculative-config: {error}") from error


def pinned_draft(config: GroupSettings, agree: Agree) -> GroupSettings:
    """As `pinned`, for the draft model."""
    asked = config.speculative_config
    if asked is None or asked.model is None or asked.num_speculative_tokens == 0:
        return config
    if (asked.model, asked.revision) == (config.model, None) and asked.method != "draft_model":
        return config  # it means the served checkpoint, at any commit
    with naming_draft():
        draft = pinned(draft_settings(config), lambda name, find: agree(f"draft-{name}", find))
    fixed = asked.model_copy(update={"revision": draft.revision})
    return config.model_copy(update={"speculative_config": fixed})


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
