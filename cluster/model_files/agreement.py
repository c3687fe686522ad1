"""How the processes of one deployment come to use the same commit, or the same files."""

from collections.abc import Callable

# Gives the value that they share under a name: the first that any of them proposes.
Agree = Callable[[str, Callable[[], str]], str]


def alone(name: str, propose: Callable[[], str]) -> str:
    """For a process that has no cluster around it."""
    return propose()
