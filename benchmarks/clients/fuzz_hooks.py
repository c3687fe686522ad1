"""Hooks for schemathesis, so that its requests get past the first checks and reach the model."""

import atexit
from collections import Counter
from typing import Any

import schemathesis

statuses: Counter[int] = Counter()
atexit.register(lambda: print("replies by status:", dict(sorted(statuses.items()))))


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: Any) -> None:
    """A made-up model name would turn most requests into a 404."""
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]


@schemathesis.hook
def after_call(context: Any, case: Any, response: Any) -> None:
    statuses[response.status_code] += 1
