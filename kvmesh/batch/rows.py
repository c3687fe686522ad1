"""One line of a batch file, and the line that answers it."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, BinaryIO, Literal
from zlib import crc32

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from kvmesh.router.http.limits import BODY_BYTES

LONGEST_LINE = BODY_BYTES + 2**16
_STRIDE = 64  # bytes of a prompt, for each two of its key
# What a prompt is made of, from what decides most of a cached prefix to what comes last in it.
_PROMPT_FIELDS = (
    *("model", "cache_salt", "tools", "system", "instructions", "instruction", "query"),
    *("messages", "prompt", "input", "documents"),
)


class Row(Struct):
    custom_id: str
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/v1/rerank",
    ]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"

    def prefix_key(self) -> bytes:
        """Rows whose prompts begin alike have keys that begin alike, at a 32nd of the size."""
        text = msgspec.json.encode([self.url, *map(self.body.get, _PROMPT_FIELDS)], order="sorted")
        pieces = (text[at : at + _STRIDE] for at in range(0, len(text), _STRIDE))
        return b"".join((crc32(piece) & 0xFFFF).to_bytes(2) for piece in pieces)


class BadRow(Exception):
    def __init__(self, problem: str, custom_id: object = None) -> None:
        super().__init__(problem)
        self.custom_id = custom_id if isinstance(custom_id, str) else None


@dataclass(frozen=True)
class Line:
    number: int
    offset: int
    data: bytes

    @property
    def id(self) -> str:
        """By it, an earlier run's output tells which lines are done and still the same."""
        return f"batch_req_{self.number}_{xxh3_64_hexdigest(self.data.strip())}"

    def row(self) -> Row:
        if len(self.data) > LONGEST_LINE:
            raise BadRow(f"it is over the limit of {BODY_BYTES // 2**20} MiB")
        try:
            fields = msgspec.json.decode(self.data, type=dict[str, Any])
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise BadRow(f"it is not a JSON object in UTF-8: {error}") from None
        try:
            return msgspec.convert(fields, Row)
        except msgspec.ValidationError as error:
            raise BadRow(str(error)[:200], fields.get("custom_id")) from None


def read_line(file: BinaryIO, number: int) -> Line | None:
    """The next. Of one that is too long, it has only the start."""
    offset = file.tell()
    data = rest = file.readline(LONGEST_LINE + 1)
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(LONGEST_LINE)
    return Line(number, offset, data.removeprefix(BOM_UTF8)) if data else None


def read_lines(file: BinaryIO) -> Iterator[Line]:
    """All but the blank ones."""
    for number in count(1):
        if (line := read_line(file, number)) is None:
            return
        if line.data.strip():
            yield line


class Response(Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Failure(Struct):
    code: str
    message: str
    line: int


class Answer(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Failure | None

    @classmethod
    def failed(
        cls,
        line: Line,
        custom_id: str | None,
        code: str,
        problem: str,
        response: Response | None = None,
    ) -> "Answer":
        return cls(
            line.id,
            custom_id,
            response,
            Failure(code, f"line {line.number}: {problem}", line.number),
        )
