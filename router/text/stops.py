"""Finds stop strings and other markers in text that arrives in pieces."""

from collections.abc import Sequence


def find_marker(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """The first of `markers` in `text`, and where it starts.

    If there is none, the position is that of the tail which more text could turn into one.
    """
    found = None
    first = tail = len(text)
    for marker in markers:
        at = text.find(marker[0])
        if at < 0:
            continue
        if (whole := text.find(marker, at)) >= 0:
            if whole < first:
                first, found = whole, marker
            continue
        at = text.find(marker[0], max(at, len(text) - len(marker) + 1))
        while 0 <= at < tail and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if 0 <= at < tail:
            tail = at
    return (tail, None) if found is None else (first, found)


class StopScanner:
    """Lets text through up to the first stop string, holding back what may be the start of one."""

    __slots__ = ("_held", "_include", "_stops", "matched")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        at, self.matched = find_marker(text, self._stops)
        if self.matched is None:
            self._held = text[at:]
            return text[:at]
        self._held = ""
        return text[:at] + self.matched if self._include else text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
