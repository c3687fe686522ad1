"""What a request's `model` picks: a model by any of its names, or one of its adapters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.router.pipeline.service import Service

_MOST_NAMED = 200  # in an error


class Offer(Protocol):
    """One model behind the endpoint."""

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def adapters(self) -> Mapping[str, Adapter]: ...

    @property
    def service(self) -> Service | None:
        """Of the version that new requests go to. None while its tokenizer has not loaded."""

    @property
    def failure(self) -> str | None: ...


Model = TypeVar("Model", bound=Offer, covariant=True)


@dataclass(frozen=True)
class Target:
    """A request keeps this, so it finishes on the versions that it began with."""

    service: Service
    name: str  # that replies give
    adapter: Adapter | None = None


class Catalog(Generic[Model]):
    """Its refusals are `RequestError`s."""

    def __init__(self, models: Callable[[], Sequence[Model]]) -> None:
        self.models = models

    def names(self) -> Iterator[tuple[str, Model]]:
        """The models' names, and then the adapters'. Of two that are equal, the first counts."""
        found: set[str] = set()
        for of_adapters in (False, True):
            for model in self.models():
                for name in model.adapters if of_adapters else model.names:
                    if name not in found:
                        found.add(name)
                        yield name, model

    def model(self, name: str | None) -> Model:
        """The one with that name, or with such an adapter. A lone model need not be named."""
        models = self.models()
        if not name and len(models) == 1:
            return models[0]
        for model in models:
            if name in model.names:
                return model
        for model in models:
            if name in model.adapters:
                return model
        names = [f"'{each}'" for each, _ in self.names()]
        more = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        known = f"This server has {', '.join(names[:_MOST_NAMED]) or 'none'}{more}."
        if not name:
            message = f"'model' is required. {known}"
            raise RequestError(message, param="model", code="missing_parameter")
        message = f"The model '{name[:200]}' does not exist. {known}"
        raise RequestError(message, param="model", status=404, code="model_not_found")

    def target(self, name: str | None) -> Target:
        model = self.model(name)
        if (service := model.service) is None:
            state = f"has failed: {model.failure}" if model.failure else "is starting"
            message = f"The model '{model.names[0]}' {state}."
            raise RequestError(message, status=503, code="unavailable", retry_after=5)
        if not name or name in model.names:
            return Target(service, model.names[0])
        return Target(service, name, model.adapters[name])
