"""A call that is the whole reply, with no marker: `{"name": ..., "arguments": ...}`.

A model whose template has no known format is made to write this, where a call is required.
"""

from collections.abc import Mapping, Sequence

from cluster.grammar import OneOf, Regex, Rule
from router.text.conversation import Tool
from router.text.reader import Reader, Steps
from router.text.tools.format import ToolFormat
from router.text.tools.json_calls import read_call_object


class BareJson(ToolFormat):
    trigger = ""
    arguments_key = "arguments"

    def fits(self, template: str) -> bool:
        return False

    def frame(self, name: str) -> tuple[str, str]:
        return f'{{"name": "{name}", "{self.arguments_key}": ', "}"

    def optional_rule(self, tools: Sequence[Tool], parallel: bool) -> Rule:
        return OneOf(Regex(r"\s*[^\s{](?s:.*)"), self.required_rule(tools, parallel))

    def read_calls(self, reader: Reader, tools: Mapping[str, Tool]) -> Steps[None]:
        while (yield from read_call_object(reader, tools)):
            yield from reader.expect(";")
            reader.mark()

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Steps[None]:
        for marker in self.markers:
            yield from reader.accept(marker)
        reader.mark()
        yield from self.read_calls(reader, tools)
        reader.rewind()
        yield from reader.say_rest()
