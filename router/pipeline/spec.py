"""What a client asks for, in the one form that every dialect translates its body to."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvmesh.router.pipeline.constraints import Constraint
from kvmesh.router.pipeline.fields import GenerationFields
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.text.conversation import Conversation

Prompts = Sequence[str | list[int]]


@dataclass(frozen=True)
class OutputLimit:
    tokens: int | None  # None is the checkpoint's own limit, else the rest of the context
    param: str
    must_fit: bool = False  # refuse a limit that the context has no room for, and do not lower it


@dataclass(frozen=True)
class GenerationSpec:
    source: Conversation | Prompts
    fields: GenerationFields
    limit: OutputLimit
    left_out: LeftOut
    constraint: Constraint | None
    n: int = 1
    logprobs: int | None = None
    echo: bool = False  # the reply repeats the prompt, with its scores if there are `logprobs`
    add_special_tokens: bool = False
    prediction: str = ""  # what the client expects much of the reply to be

    @property
    def may_compile(self) -> bool:
        chat = self.source if isinstance(self.source, Conversation) else None
        binds = chat and any(chat.tool_choice.mode != "auto" or each.strict for each in chat.tools)
        return bool(binds or self.constraint)
