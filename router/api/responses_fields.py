"""A request to OpenAI's Responses API, and its translation to a `Job`. Nothing is stored."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cluster.errors import RequestError
from router.api import limits
from router.api.body import Body, items
from router.api.chat_fields import EffortLevel, Function, TextContent, joined, plain_role
from router.api.fields import (
    Count,
    GenerationFields,
    TemplateFields,
    TextOnly,
    ToolName,
    TopLogprobs,
    json_constraint,
)
from router.api.job import Job, OutputLimit
from router.text.conversation import (
    Conversation,
    Effort,
    JsonObject,
    Message,
    ToolCall,
    ToolChoice,
    merge_turns,
)

_LOGPROBS = "message.output_text.logprobs"


class InputItem(Body):
    """The fields that apply depend on the type."""

    type: Annotated[
        Literal["message", "function_call", "function_call_output", "reasoning"], TextOnly
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: TextContent = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: TextContent = ""

    def message(self, place: int) -> Message:
        if self.type == "function_call":
            return Message("assistant", calls=[ToolCall(self.call_id, self.name, self.arguments)])
        if self.type == "function_call_output":
            return Message("tool", joined(self.output), call_id=self.call_id)
        if self.type == "reasoning":
            return Message("assistant", reasoning=joined(self.content))
        if self.role is None:
            param = f"input[{place}].role"
            raise RequestError(f"'{param}' is required.", param=param, code="missing_parameter")
        return Message(plain_role(self.role), joined(self.content))


class FunctionType(Body):
    type: Literal["function"]


class FunctionTool(Function, FunctionType):
    """With these bases the type is checked first, so a hosted tool is refused as such."""


class FunctionChoice(FunctionType):
    name: ToolName


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionChoice], items(limits.TOOLS)]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")


class TextConfig(Body):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(Body):
    effort: EffortLevel | None = None


class ResponsesRequest(GenerationFields, TemplateFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationFields.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "max_tool_calls": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
    }

    input: str | Annotated[list[InputItem], items(limits.MESSAGES, least=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], items(limits.TOOLS)] = Field([])
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    # Reasoning comes back as plain text, which serves wherever the encrypted kind would.
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], items(16)
    ] = Field([])
    top_logprobs: TopLogprobs = 0
    metadata: JsonObject = Field({})

    def job(self) -> Job:
        conversation = Conversation(
            merge_turns(self._parts(), ("system", "assistant")),
            tuple(function.tool() for function in self.tools),
            self._tool_choice(),
            self.chat_template_kwargs,
            Effort.at(self.reasoning.effort, "reasoning.effort"),
            param="input",
        )
        wanted = self.text.format
        return Job(
            conversation,
            self,
            OutputLimit(self.max_output_tokens, "max_output_tokens", must_fit=False),
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
            constraint=json_constraint(wanted.type, wanted.schema_, "text.format"),
        )

    def _parts(self) -> Iterator[Message]:
        if self.instructions:
            yield Message("system", self.instructions)
        if isinstance(self.input, str):
            yield Message("user", self.input)
        else:
            yield from (item.message(place) for place, item in enumerate(self.input))

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, FunctionChoice):
            return ToolChoice("required", (choice.name,), parallel=False)
        if isinstance(choice, AllowedFunctions):
            names = tuple(function.name for function in choice.tools)
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)
