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
    logprobs_param: str = "top_logprobs"
    echo: bool = False  # the reply repeats the prompt, with its scores if there are `logprobs`
    prompt_logprobs: int | None = None  # the reply lists the prompt's scores, apart from that
    score_from: int | None = None  # the first token of the prompt that either scores; -1 is none
    add_special_tokens: bool = False
    prediction: str = ""  # what the client expects much of the reply to be

    @property
    def prompt_top(self) -> int | None:
        """The alternatives to find for each token of the prompt. None if it is not scored."""
        asked = [self.logprobs] if self.echo and self.logprobs is not None else []
        if self.prompt_logprobs is not None:
            asked.append(max(1, self.prompt_logprobs))  # which tells whether it was the likeliest
        return max(asked, default=None)

    @property
    def may_compile(self) -> bool:
        chat = self.source if isinstance(self.source, Conversation) else None
        binds = chat and any(chat.tool_choice.mode != "auto" or each.strict for each in chat.tools)
        return bool(binds or self.constraint)
