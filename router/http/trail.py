"""What is known of one HTTP request. Each part that handles it adds what it learns."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from kvmesh.cluster.config.tenants import DEFAULT_TENANT, Tenant
from kvmesh.cluster.errors import RequestError
from kvmesh.router.http.accounts import Account

_MOST_PHASES = 128  # a list of a thousand prompts has more than anyone would read
_SPOKEN_BY_THE_SERVER = (401, 403, 413, 429, 500, 503)


@dataclass(slots=True)
class Usage:
    """Running totals, since a stream may report them in every chunk of every choice."""

    prompt: int = 0
    cached: int = 0  # of the prompt's
    output: int = 0
    reasoning: int = 0  # of the output's
    accepted_drafts: int = 0  # of the output's
    rejected_drafts: int = 0  # beside them

    @property
    def by_kind(self) -> dict[str, int]:
        return {"prompt": self.prompt, "cached": self.cached, "output": self.output}


class Phase(NamedTuple):
    name: str
    began: float
    ended: float
    group: str | None = None


@dataclass(slots=True, eq=False)
class Trail:
    """It holds no text of a prompt or a reply. Times are on the monotonic clock."""

    began: float = 0.0
    account: Account | None = None  # None unless its key is known
    model: str | None = None
    adapter: str | None = None
    usage: Usage | None = None  # once a group has taken it
    finishes: list[str] = field(default_factory=list)  # of its choices
    group: str | None = None  # the last
    prefill_group: str | None = None
    waited: float = 0.0  # seconds, for any group to be ready
    queued: float | None = None  # seconds, for that and then for its turn
    first_token_at: float | None = None
    error: RequestError | None = None
    phases: list[Phase] | None = None  # None unless it is traced
    sampling: dict[str, float] = field(default_factory=dict)
    _charged: tuple[int, int] = (0, 0)

    @property
    def tenant(self) -> Tenant:
        return self.account.tenant if self.account else DEFAULT_TENANT

    @property
    def reason(self) -> str | None:
        """Why it was refused, or failed. Other errors' messages may quote what the client sent."""
        if (error := self.error) is None:
            return None
        if error.status in _SPOKEN_BY_THE_SERVER:
            return error.message
        kind = error.code or ("not_found" if error.status == 404 else "invalid_request")
        return kind + (f": {error.param:.100}" if error.param else "")

    def phase(self, name: str, began: float, ended: float, group: str | None = None) -> None:
        if self.phases is not None and len(self.phases) < _MOST_PHASES:
            self.phases.append(Phase(name, began, max(began, ended), group))

    def check_limits(self) -> None:
        if self.account is not None and self.account.limited:
            self.account.check()

    def settle(self) -> None:
        """Bring its tenant's account up to what it has cost so far. Cached tokens are free."""
        usage, (requests, tokens) = self.usage, self._charged
        cost = (1, usage.prompt - usage.cached + usage.output) if usage else (0, 0)
        if self.account is not None and cost != self._charged:
            self.account.charge(cost[0] - requests, cost[1] - tokens)
            self._charged = cost


current_trail: ContextVar[Trail] = ContextVar("current_trail")


def trail() -> Trail:
    """Outside a request, one that nobody reads."""
    return current_trail.get(None) or Trail()
