"""Messages and tools as OpenAI's chat completions write them."""

from typing import Annotated, Literal

import msgspec
from pydantic import Field

from cluster.errors import RequestError
from router.api import limits
from router.api.body import Body, items
from router.api.fields import TemplateFields, TextOnly, ToolName
from router.text.conversation import (
    Conversation,
    Effort,
    JsonObject,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)

EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Body):
    type: Annotated[
        Literal["text", "input_text", "output_text", "reasoning_text", "refusal"], TextOnly
    ]
    text: str = ""
    refusal: str = ""


TextContent = str | Annotated[list[TextPart], items(limits.MESSAGES)]


def joined(content: TextContent) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)


def plain_role(role: str) -> str:
    return "system" if role == "developer" else role


class CalledFunction(Body):
    name: str
    arguments: str | JsonObject = "{}"


class ChatToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextContent | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ChatToolCall], items(limits.MESSAGES)] = Field([])
    tool_call_id: str | None = None

    def message(self, place: int) -> Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            param = f"messages[{place}].content"
            raise RequestError(f"'{param}' is required.", param=param, code="missing_parameter")
        return Message(
            plain_role(self.role),
            joined(self.content or ""),
            self.name,
            self.reasoning_content or self.reasoning,
            [call.call() for call in self.tool_calls],
            self.tool_call_id,
        )


ChatMessages = Annotated[list[ChatMessage], items(limits.MESSAGES, least=1)]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: ToolName


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], items(limits.TOOLS)]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ConversationFields(TemplateFields):
    """All that shapes a chat's prompt, but for its messages."""

    tools: Annotated[list[ChatTool], items(limits.TOOLS)] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: EffortLevel | None = None
    documents: Annotated[list[JsonObject], items(limits.MESSAGES)] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        documents = {"documents": self.documents} if self.documents else {}
        return Conversation(
            [message.message(place) for place, message in enumerate(messages)],
            tuple(tool.function.tool() for tool in self.tools),
            self._tool_choice(),
            documents | self.chat_template_kwargs,
            Effort.at(self.reasoning_effort, "reasoning_effort"),
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", (choice.function.name,), parallel=False)
        if isinstance(choice, AllowedTools):
            names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)
