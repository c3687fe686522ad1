"""One choice's reply, read from its tokens: text, stop strings, reasoning and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from router.text.conversation import Tool
from router.text.detokenizer import Detokenizer
from router.text.reader import Kind, Piece, Reader, Steps
from router.text.reasoning import Thinking
from router.text.stops import StopScanner
from router.text.tokenizer import Tokenizer
from router.text.tools.format import ToolFormat


@dataclass(frozen=True)
class ReplyRules:
    """How the replies to one request are read."""

    hidden: frozenset[int] = frozenset()  # tokens that add no text
    stops: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0  # stop strings do not count within these
    starts_text: bool = False  # the reply is a text of its own, and does not continue the prompt
    thinking: Thinking | None = None
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    single_call: bool = False


class Reply:
    def __init__(self, tokenizer: Tokenizer | None, rules: ReplyRules) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0
        self.characters = 0  # before stop strings and markup are taken out
        self._rules = rules
        self._detokenizer = tokenizer and Detokenizer(tokenizer, rules.hidden, rules.starts_text)
        self._stops = StopScanner(rules.stops, rules.include_stop) if rules.stops else None
        self._reader = Reader(rules.single_call)
        self._parser = self._parse() if rules.thinking or rules.tool_format else None

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    @property
    def called_tools(self) -> bool:
        """It has made calls, and did not break off within one."""
        return self._reader.calls > 0 and not self._reader.in_call

    def feed(self, token: int) -> bool:
        """Read one token. True if the reply ends with it."""
        self.tokens += 1
        text = self._detokenizer.feed(token) if self._detokenizer else ""
        self.characters += len(text)
        stopped = False
        if self._stops and self.tokens > self._rules.min_tokens:
            text = self._stops.feed(text)
            stopped = self._stops.matched is not None
        reader = self._reader
        if self._parser is None:
            if text:
                reader.pieces.append((Kind.TEXT, text))
            return stopped
        was_thinking = reader.thinking
        reader.text += text
        next(self._parser, None)
        self.reasoning_tokens += was_thinking or reader.thinking
        return stopped or reader.satisfied

    def end(self) -> None:
        """Let out all that was held back."""
        text = ""
        if self._detokenizer and self.stop_string is None:
            text = (self._stops.flush() if self._stops else "") + self._detokenizer.flush()
        self._reader.text += text
        self._reader.ended = True
        next(self._parser or self._reader.say_rest(), None)

    def drain(self) -> list[Piece]:
        """What was read since the last call, with neighbours of one kind joined."""
        pieces, self._reader.pieces = self._reader.pieces, []
        if len(pieces) < 2:
            return pieces
        joined: list[Piece] = []
        for kind, run in groupby(pieces, key=lambda piece: piece[0]):
            texts = [text for _, text in run]
            joined += [(kind, text) for text in (texts if kind is Kind.CALL else ["".join(texts)])]
        return joined

    def _parse(self) -> Steps[None]:
        rules, reader = self._rules, self._reader
        if rules.thinking:
            yield from rules.thinking.read(reader)
        if rules.tool_format:
            yield from rules.tool_format.read(reader, rules.tools)
            reader.close()
        else:
            yield from reader.say_rest()
