"""OpenVINO GenAI's prompt lookup, in process, on the very token ids that kvmesh was asked about."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu.gguf_file import write_gguf
from benchmarks.cpu.peers import OPENVINO, PeerProcess
from benchmarks.speculation.outcome import Outcome, Reply


class Lookup(NamedTuple):
    num_assistant_tokens: int
    max_ngram_size: int


_LOOKUPS = (Lookup(3, 3), Lookup(7, 3), Lookup(15, 3), Lookup(31, 3))
_LONGER_NGRAM = 6


class OpenVino:
    def __init__(self, process: PeerProcess, end_token: int) -> None:
        self._process = process
        self._end_token = end_token

    def measure(self, like: Outcome, output: int, lookup: Lookup) -> Outcome:
        """Each turn's prompts are those of `like`, and go in as one batch."""
        options = {**lookup._asdict(), "eos_token_id": self._end_token}
        seconds, turns = 0.0, []
        for replies in zip(*like.talks, strict=True):
            prompts = [reply.prompt for reply in replies]
            took, outputs = self._process.ask(["generate", prompts, output, options], None)
            seconds += took
            turns.append(list(map(Reply, prompts, outputs)))
        return Outcome(seconds, [list(talk) for talk in zip(*turns, strict=True)])

    def best_lookup(self, like: Outcome, output: int) -> Lookup:
        """The fastest length of draft, and then of n-gram. `like` is of an uncounted round."""
        self.measure(like, 1, _LOOKUPS[0])  # so that every trial finds the prompts cached
        rates = {lookup: self.measure(like, output, lookup).rate for lookup in _LOOKUPS}
        longer = max(rates, key=rates.__getitem__)._replace(max_ngram_size=_LONGER_NGRAM)
        rates[longer] = self.measure(like, output, longer).rate
        return max(rates, key=rates.__getitem__)


@contextmanager
def running(folder: Path, home: Path) -> Iterator[OpenVino]:
    end_token = json.loads((folder / "config.json").read_text())["eos_token_id"]
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, weights := Path(scratch, "weights.gguf"), "bfloat16")
        setting = (*OPENVINO.settings("bfloat16")[0], "lookup")
        with OPENVINO.running(home, weights, setting) as process:
            yield OpenVino(process, end_token)
