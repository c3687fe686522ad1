"""A request to Anthropic's Messages API, and its translation to a `Job`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

import msgspec
from pydantic import Field

from cluster.errors import RequestError
from router.api import limits
from router.api.body import Body, items
from router.api.chat_fields import EffortLevel, TextContent, joined
from router.api.fields import (
    Count,
    GenerationFields,
    StopStrings,
    TemplateFields,
    TextOnly,
    ToolName,
    json_constraint,
)
from router.api.job import Job, OutputLimit
from router.text.conversation import (
    Conversation,
    Effort,
    JsonObject,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    merge_turns,
)


class InputBlock(Body):
    """The fields that apply depend on the type."""

    type: Annotated[
        Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"], TextOnly
    ]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: JsonObject = Field({})
    tool_use_id: str = ""
    content: TextContent = ""
    is_error: bool = False

    def message(self, role: str) -> Message:
        if self.type == "tool_result":
            result = ("Error: " if self.is_error else "") + joined(self.content)
            return Message("tool", result, call_id=self.tool_use_id)
        if self.type == "tool_use":
            arguments = msgspec.json.format(msgspec.json.encode(self.input), indent=0).decode()
            return Message(role, calls=[ToolCall(self.id, self.name, arguments)])
        return Message(role, self.text, reasoning=self.thinking or None)


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[InputBlock], items(limits.MESSAGES)]


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    strict: bool = False


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type != "tool":
            mode = "required" if self.type == "any" else self.type
            return ToolChoice(mode, None, not self.disable_parallel_tool_use)
        if self.name is None:
            raise RequestError("'tool_choice.name' is required.", param="tool_choice.name")
        return ToolChoice("required", (self.name,), parallel=False)


class ThinkingConfig(Body):
    type: Literal["enabled", "disabled", "adaptive"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: EffortLevel | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TemplateFields):
    model: str | None = None
    messages: Annotated[list[InputMessage], items(limits.MESSAGES, least=1)]
    system: TextContent = ""
    tools: Annotated[list[ClientTool], items(limits.TOOLS)] = Field([])
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="adaptive")
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> Conversation:
        messages = merge_turns(self._parts(), ("system", "user", "assistant"))
        last = messages[-1]
        effort = Effort.at(self.output_config.effort, "output_config.effort")
        if self.thinking.type != "adaptive":
            level = self.output_config.effort
            effort = Effort("thinking", self.thinking.type == "enabled", level)
        return Conversation(
            messages,
            tuple(Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools),
            self.tool_choice.choice(),
            self.chat_template_kwargs,
            effort,
            continue_final_message=last.role == "assistant" and not last.calls,
        )

    def _parts(self) -> Iterator[Message]:
        if self.system:
            yield Message("system", joined(self.system))
        for message in self.messages:
            content = message.content or ""
            if isinstance(content, str):
                yield Message(message.role, content)
            else:
                yield from (block.message(message.role) for block in content)


class MessagesRequest(GenerationFields, CountTokensRequest):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationFields.unsupported,
        "container": (),
        "mcp_servers": ([],),
    }

    max_tokens: Count
    stop_sequences: StopStrings = Field([])
    output_format: OutputFormat | None = Field(None, description="Now output_config.format.")

    def stop_strings(self) -> list[str]:
        return self.stop_sequences + super().stop_strings()

    def job(self) -> Job:
        wanted, constraint = self.output_config.format or self.output_format, None
        if wanted is not None:
            param = "output_config.format" if self.output_config.format else "output_format"
            constraint = json_constraint(wanted.type, wanted.schema_, param)
        limit = OutputLimit(self.max_tokens, "max_tokens", must_fit=False)
        return Job(self.conversation(), self, limit, constraint=constraint)
