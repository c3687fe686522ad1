"""Any block can be computed again, so a fault in a transfer is logged and never ends the group."""

import logging
import re
from collections.abc import Callable
from typing import Any

from kvmesh.cluster.logs import Seldom

log = Seldom(logging.getLogger("kvmesh.cache"))


def attempt(what: str, action: Callable[..., object], *args: Any) -> bool:
    """False if it failed. The caller then reports its blocks as missing."""
    try:
        action(*args)
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        log.warning("%s failed: %r", what, error, kind=what + re.sub(r"\d+", "", repr(error)))
        return False
    return True
