"""A conversation, in the one form that every chat dialect is translated to."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: JsonObject | None = None  # a JSON schema
    strict: bool = False  # the schema binds even a call that the model makes of its own accord


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the reply that made it was cut short


@dataclass
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool message answers


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the tools that may be called; None is all
    parallel: bool = True


@dataclass(frozen=True)
class Effort:
    """Whether, and how hard, the model is asked to think."""

    param: str  # the request field that asks
    thinks: bool
    level: str | None = None

    @classmethod
    def at(cls, level: str | None, param: str) -> "Effort | None":
        return None if level is None else cls(param, level != "none", level)

    def variables(self) -> JsonObject:
        """Qwen's templates read the first of these, and DeepSeek's the second."""
        switches = {"enable_thinking": self.thinks, "thinking": self.thinks}
        return switches if self.level is None else {**switches, "reasoning_effort": self.level}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    param: str = "messages"  # the request field that errors name


def merge_turns(parts: Iterable[Message], roles: Container[str]) -> list[Message]:
    """Join neighbours that have one of `roles`, for dialects that send a turn in several parts."""
    messages: list[Message] = []
    for role, run in groupby(parts, key=lambda part: part.role):
        turn = list(run)
        if role not in roles:
            messages += turn
            continue
        content = "\n".join(part.content for part in turn if part.content)
        reasoning = "\n".join(part.reasoning for part in turn if part.reasoning)
        calls = [call for part in turn for call in part.calls]
        messages.append(Message(role, content, reasoning=reasoning or None, calls=calls))
    return messages
