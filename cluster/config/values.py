"""The kinds of value that several settings have, and how users may write them."""

import json
import unicodedata
from typing import Annotated, Any

from pydantic import BeforeValidator

from kvmesh.cluster.config.sizes import parse_count, parse_size

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp8-e4m3": "fp8",
}


Size = Annotated[int, BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v)]
Tokens = Annotated[int, BeforeValidator(lambda v: parse_count(v) if isinstance(v, str) else v)]


def json_object(value: Any) -> dict[str, Any]:
    """A mapping, or the JSON text of one."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        found = json.loads(json.dumps(parsed, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f'should be a JSON object, like {{"name": 1}}, not {value!r}')
    return found


JsonObject = Annotated[dict[str, Any], BeforeValidator(json_object)]


def usual_spelling(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.").replace("_", "-")
    return _DTYPE_ALIASES.get(name, name)


def sendable_key(given: str) -> str:
    """A key that was read from a file or a Kubernetes secret often ends in a newline."""
    if not (key := given.strip()):
        raise ValueError("is empty; leave it unset to serve without a key")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("must be printable ASCII, since it travels in an HTTP header")
    return key


def check_showable(text: str) -> None:
    """For a name that goes into replies, logs and terminals."""
    if any(unicodedata.category(each) == "Cc" for each in text):
        raise ValueError(f"must not hold control characters, as {text!r} does")
