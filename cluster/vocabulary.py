"""A checkpoint's tokenizer as llguidance sees it. Gateways and ranks must build it alike."""

from dataclasses import dataclass
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

_FILE = "tokenizer.json"
# llguidance wants one end token, but which tokens end a sequence differs by request. So it gets
# one of its own, just past the real vocabulary, that is never drawn.
_END = "<|kvmesh_end_of_grammar|>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: LLTokenizer
    size: int  # real tokens
    markers: dict[str, int]  # added tokens that no text pattern matches, such as <tool_call>

    def matcher(self, source: str) -> LLMatcher:
        """Never raises: a matcher keeps its error. llguidance's limits count work, not time, so
        every process reaches the same verdict."""
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokenizer, source, log_level=0, limits=limits)


def count_tokens(model_folder: Path) -> int | None:
    """One more than the tokenizer's largest id; None if the folder has no tokenizer."""
    path = model_folder / _FILE
    return _size(Tokenizer.from_file(str(path))) if path.exists() else None


def load_vocabulary(model_folder: Path, logits: int = 0) -> Vocabulary:
    """Masks will cover at least `logits` ids. Takes up to a second. Raises `ValueError`."""
    path = model_folder / _FILE
    if not path.exists():
        raise ValueError(f"the checkpoint has no {_FILE}")
    source = Tokenizer.from_file(str(path))
    source.no_padding()
    source.no_truncation()
    size, added = _size(source), source.get_added_tokens_decoder()
    source.add_special_tokens([_END])
    end = source.token_to_id(_END)
    assert end is not None
    tokenizer = LLTokenizer(source.to_str(), n_vocab=max(logits, size, end + 1), eos_token=end)
    markers = {
        token.content: token_id
        for token_id, token in added.items()
        if tokenizer.is_special_token(token_id)
    }
    return Vocabulary(tokenizer, size, markers)


def _size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1
