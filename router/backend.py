"""What the pipeline needs from the fleet: tokens for a request, wherever they come from."""

from dataclasses import dataclass
from typing import Protocol

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.request import Delta, GenerateRequest


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int  # of the logits, which a tokenizer's may differ from
    max_model_len: int  # prompt plus output
    speculates: bool = False  # some group has a use for a request's prediction
    generates: bool = True  # False if the checkpoint has no output head


class Superseded(RequestError):
    """Another version of the model has taken over. Make the request again, with its tokenizer."""

    def __init__(self) -> None:
        message = "The model was updated while the request waited. Try again."
        super().__init__(message, status=503, code="unavailable", retry_after=1)


class Generation(Protocol):
    """A running request. Failover happens behind it: no token is lost or repeated."""

    @property
    def group(self) -> str:
        """The id of the group that was chosen."""

    @property
    def prefill_group(self) -> str | None:
        """The id of the group that computes the prompt, if that is another."""

    @property
    def system_fingerprint(self) -> str:
        """Names the version of the model that makes the reply. It never changes in a request."""

    async def next(self) -> list[Delta]:
        """Wait for news and return all that has piled up; empty once every choice has ended.

        A choice ends with `Finish.STOP`, `LENGTH` or `ERROR`, or silently when it is cancelled.
        """

    def cancel(self, choice: int, kept: int | None = None) -> None:
        """End one choice, as when it has written a stop string.

        `kept` is how many of its tokens the client's usage counts, if not all that `next` gave.
        """

    def close(self) -> None:
        """End whatever still runs. Must always be called; calling it twice is harmless."""


class Backend(Protocol):
    """The async methods wait while no group is ready, and raise `RequestError` with 429 or 503.

    A backend serves one version of the model, and raises `Superseded` when that is over.
    """

    def known_limits(self) -> ModelLimits | None:
        """None until some group has been ready. Never wakes one."""

    async def limits(self) -> ModelLimits:
        """Call it before tokenising: under overload it refuses, so that refusals stay cheap."""

    async def generate(self, request: GenerateRequest, admitted: bool = False) -> Generation:
        """`admitted` marks a list's later prompts, which no full queue refuses."""
