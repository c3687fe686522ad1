"""Writes a conversation as the prompt that the model was trained on.

Templates differ in how they take tools and earlier calls, and many know of neither. So the
template is tried on a small conversation at the start, and what it leaves out is written for it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.errors import RequestError
from router.text.conversation import Conversation, JsonObject, Message, Tool, ToolCall, merge_turns
from router.text.reasoning import detect_thinking
from router.text.template import Template, TemplateRefusal, template_sources
from router.text.tools import detect_format
from router.text.tools.bare_json import BareJson
from router.text.tools.format import ToolFormat, parse_arguments

_CONTINUE_HERE = "KVMESH_CONTINUES_HERE "
_TRIAL_TOOL = Tool("trial_tool", "A trial.", {"type": "object", "properties": {}})
_TRIAL_CALL = ToolCall("trial0001", "trial_call", '{"key": "trial_value"}')
_TRIAL_QUESTION = Message("user", "A question.")
_TRIAL_RESULT = Message("tool", "trial_result", call_id=_TRIAL_CALL.id)


@dataclass(frozen=True)
class _CallStyle:
    """How a template wants a message with tool calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""


_CALL_STYLES = [_CallStyle(as_text, blank) for as_text in (False, True) for blank in ("", None)]


class ChatFormat:
    def __init__(self, plain: Template, with_tools: Template) -> None:
        self._plain = plain
        self._with_tools = with_tools
        self._lists_tools = _TRIAL_TOOL.name in self._try([_TRIAL_QUESTION], _CallStyle())
        self._call_style: _CallStyle | None = None
        history = [_TRIAL_QUESTION, Message("assistant", calls=[_TRIAL_CALL]), _TRIAL_RESULT]
        for style in _CALL_STYLES:
            trial = self._try(history, style)
            if "trial_value" in trial and "trial_result" in trial:
                self._call_style = style
                break
        own_format = detect_format(with_tools.source + trial)
        self.knows_tools = own_format is not None
        self.tool_format: ToolFormat = own_format or BareJson()
        history[1] = Message("assistant", "A call.")
        self._takes_results = self.knows_tools and "trial_result" in self._try(
            history, _CallStyle()
        )
        self.thinking = detect_thinking(plain.source)
        self.takes_effort = self.thinking is not None or "reasoning_effort" in plain.source

    def _try(self, messages: list[Message], style: _CallStyle) -> str:
        variables = {
            "messages": [_as_json(message, style) for message in messages],
            "tools": [_tool_as_json(_TRIAL_TOOL)],
            "add_generation_prompt": True,
        }
        try:
            return self._with_tools.render(variables)
        except TemplateRefusal:  # a refusal answers the question that the trial asks
            return ""

    def render(self, conversation: Conversation) -> str:
        tools = conversation.tools
        messages = [self._with_template_ids(message) for message in conversation.messages]
        may_call = bool(tools) and conversation.tool_choice.mode != "none"
        if self._call_style is None and any(m.calls or m.role == "tool" for m in messages):
            messages = self._calls_as_text(messages, may_call or self.knows_tools)
        if may_call and not self._lists_tools:
            messages[0] = self._with_tool_list(messages[0], tools)
        continuing = conversation.continue_final_message
        if continuing:
            messages[-1] = replace(messages[-1], content=messages[-1].content + _CONTINUE_HERE)

        style = self._call_style or _CallStyle()
        variables = {
            **(conversation.effort.variables() if conversation.effort else {}),
            **conversation.variables,
            "messages": [_as_json(message, style) for message in messages],
            "tools": [_tool_as_json(tool) for tool in tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt and not continuing,
        }
        try:
            prompt = (self._with_tools if tools else self._plain).render(variables)
            return _cut_at_continuation(prompt) if continuing else prompt
        except TemplateRefusal as refusal:
            raise RequestError(
                f"The model's chat template refused the {conversation.param}: {refusal}",
                param=conversation.param,
            ) from refusal

    def _with_template_ids(self, message: Message) -> Message:
        if not message.calls and message.call_id is None:
            return message
        rename = self.tool_format.template_id
        calls = [replace(call, id=rename(call.id)) for call in message.calls]
        return replace(message, calls=calls, call_id=message.call_id and rename(message.call_id))

    def _calls_as_text(self, messages: list[Message], show_calls: bool) -> list[Message]:
        """Calls become the assistant's text, and results the user's if the template needs that.

        A model that was not taught to call tools copies the calls that it is shown.
        """
        calls: dict[str | None, ToolCall] = {}
        turns: list[Message] = []
        for message in messages:
            calls.update((call.id, call) for call in message.calls)
            if message.role == "tool" and not self._takes_results:
                call = calls.get(message.call_id)
                source = f"{call.name} for {call.arguments}" if call else "the function"
                turns.append(Message("user", f"Use this result of {source}:\n{message.content}"))
            elif message.content or show_calls or not message.calls:
                written = map(self.tool_format.write, message.calls if show_calls else ())
                text = "\n".join(filter(None, (message.content, *written)))
                turns.append(replace(message, content=text, calls=[]))
        # Some templates insist that the roles alternate.
        return merge_turns(turns or [Message("assistant")], ("user",))

    def _with_tool_list(self, first: Message, tools: tuple[Tool, ...]) -> Message:
        listed = (json.dumps(_tool_as_json(tool)["function"], ensure_ascii=False) for tool in tools)
        example = self.tool_format.write(ToolCall("", "NAME", '{"ARGUMENT": "VALUE"}'))
        guide = "\n".join(
            ["You can call these functions:", *listed, "To call one, write:", example]
        )
        # Some templates refuse a system message, so none is added.
        parts = (first.content, guide) if first.role == "system" else (guide, first.content)
        return replace(first, content="\n\n".join(parts))


def load_chat_format(
    folder: Path, override: str | None, special_tokens: Mapping[str, str]
) -> ChatFormat | None:
    """None if the checkpoint has no default template and none is given."""
    sources = template_sources(folder, override)
    if "default" not in sources:
        return None
    plain = Template(sources["default"], special_tokens)
    if "tool_use" not in sources:
        return ChatFormat(plain, plain)
    return ChatFormat(plain, Template(sources["tool_use"], special_tokens))


def _as_json(message: Message, style: _CallStyle) -> JsonObject:
    """Templates ask whether a key is there, so what is absent has no key."""
    entry: JsonObject = {"role": message.role, "content": message.content}
    if message.name is not None:
        entry["name"] = message.name
    if message.reasoning is not None:
        entry["reasoning_content"] = entry["thinking"] = message.reasoning
    if message.call_id is not None:
        entry["tool_call_id"] = message.call_id
    if message.calls:
        entry["content"] = message.content or style.no_content
        entry["tool_calls"] = [_call_as_json(call, style) for call in message.calls]
    return entry


def _call_as_json(call: ToolCall, style: _CallStyle) -> JsonObject:
    arguments = call.arguments if style.arguments_as_text else parse_arguments(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool_as_json(tool: Tool) -> JsonObject:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def _cut_at_continuation(prompt: str) -> str:
    head, found, tail = prompt.rpartition(_CONTINUE_HERE.rstrip())
    if not found:
        raise TemplateRefusal("it leaves out the final message, which is to be continued")
    # A template that trims the space after the tag would have trimmed the message's own.
    return head if tail.startswith(" ") else head.rstrip()
