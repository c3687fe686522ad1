"""Turns a request's constraints into a `Grammar` that is known to work, before it is admitted.

A constraint is a tree of rules. It becomes one llguidance document: a Lark grammar for the tree's
shape, which refers to an inner grammar for each JSON schema and each grammar that a client wrote.
"""

import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from cachetools import LRUCache
from llguidance import regex_to_lark

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.request import Grammar
from kvmesh.router.grammar.check import Checker, Written
from kvmesh.router.grammar.schema_words import restated
from kvmesh.router.grammar.schemas import enforceable, explain

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_COMPILE_SECONDS = 5.0
MAX_WHITESPACE = 32

_WHITESPACE = rf"[ \t\n\r]{{1,{MAX_WHITESPACE}}}"
_BLANK = r"(?:[ \t\n\r]|\\[stnr ]|\\x(?:20|09|0[aAdD]))"
_WHITESPACE_RUN = re.compile(
    rf"(?P<set>{_BLANK}|\[{_BLANK}+\])(?P<count>[?*+]?|\{{\d{{1,4}}(?:,\d{{0,4}})?\}})"
)
_ANY_TEXT = "/(?s:.*)/"
_CACHED_GRAMMARS = 256
_CHECKERS = 2  # so that one slow grammar holds up no other
_MAX_MESSAGE = 600


@dataclass(frozen=True)
class Json:
    """A JSON value. Its schema is the root of its own `$ref`s."""

    schema: Mapping[str, Any] | bool
    name: str = ""  # whose it is, for a refusal: "the tool 'search'"


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choice:
    options: Sequence[str]


@dataclass(frozen=True)
class Ebnf:
    """A grammar in GBNF or Lark."""

    text: str


@dataclass(frozen=True)
class JsonString:
    """A JSON string, with its quotes, whose decoded content follows `inner`."""

    inner: Regex | Ebnf


@dataclass(frozen=True)
class Text:
    """A literal. Markers in it, such as <tool_call>, are tokens if the tokenizer has them."""

    text: str


@dataclass(frozen=True)
class Space:
    """Up to `MAX_WHITESPACE` characters of whitespace, or none."""


@dataclass(frozen=True)
class Until:
    """Free text, up to and including a literal."""

    marker: str


@dataclass(frozen=True)
class Repeat:
    part: "Rule"
    least: int = 0
    most: int | None = None


class Series:
    """A `Regex` or `Ebnf` directly before a `Text` ends at the first place where both match."""

    def __init__(self, *parts: "Rule") -> None:
        self.parts = parts


class OneOf:
    def __init__(self, *parts: "Rule") -> None:
        self.parts = parts


Rule = Json | Regex | Choice | Ebnf | JsonString | Text | Space | Until | Repeat | Series | OneOf


class GrammarCompiler:
    """Safe to share between threads. Requests for one grammar share one compilation.

    Its child processes start when they are first needed, and end with it or with this process.
    """

    def __init__(self, model_folder: Path, timeout: float = MAX_COMPILE_SECONDS) -> None:
        self._folder = model_folder
        self._timeout = timeout
        self._lock = threading.Lock()
        self._markers: Mapping[str, int] | None = None
        self._jobs: LRUCache[tuple[str, str], Future[Grammar]] = LRUCache(_CACHED_GRAMMARS)
        self._pool = ThreadPoolExecutor(_CHECKERS, "grammar-compile")
        self._idle: list[Checker] = []

    def compile(self, rule: Rule, param: str, tenant: str = "") -> Grammar:
        """Blocks. Raises `RequestError`, which names `param` as the field at fault."""
        schemas: list[Json] = []
        try:
            draft = _Draft(rule, self._load_markers())
            text, schemas = draft.text(), draft.schemas
            spec = self._spec(text, tenant)
            if wait([spec], 2 * self._timeout).not_done:
                spec.cancel()  # only if it has not begun; one that has ends within the timeout
            return spec.result()
        except CancelledError:
            message = "the server is busy compiling other grammars"
            raise RequestError(message, param=param, status=503, retry_after=1) from None
        except RecursionError:
            raise RequestError(f"{param} is nested too deeply", param=param) from None
        except ValueError as error:
            reason = _reason(str(error), schemas)
            raise RequestError(f"{param} cannot be enforced: {reason}", param=param) from None

    def _load_markers(self) -> Mapping[str, int]:
        with self._lock:
            if self._markers is None:
                self._idle.append(Checker(self._folder))
                self._markers = self._idle[0].markers
            return self._markers

    def _spec(self, draft: str, tenant: str) -> Future[Grammar]:
        with self._lock:
            spec = self._jobs.get((tenant, draft))
            # A refusal is not kept: a busy machine may have caused it.
            if spec is None or spec.cancelled() or (spec.done() and spec.exception()):
                spec = self._jobs[tenant, draft] = self._pool.submit(self._check, draft, tenant)
            return spec

    def _check(self, draft: str, tenant: str) -> Grammar:
        with self._lock:
            self._idle = [checker for checker in self._idle if checker.alive]
            idle = self._idle.pop() if self._idle else None
        checker = idle or Checker(self._folder)
        try:
            return Grammar(checker.check(draft, self._timeout), tenant)
        finally:
            with self._lock:
                self._idle.append(checker)


class _Draft:
    """A rule tree as llguidance's grammars, but for clients' own, which are slow to convert."""

    def __init__(self, rule: Rule, markers: Mapping[str, int]) -> None:
        self.schemas: list[Json] = []
        self._markers = markers
        self._definitions: dict[str, str] = {}  # a Lark head for each body
        self._inner: dict[str, str] = {}  # a name for each inner grammar's JSON member
        self._expressions: dict[int, str] = {}  # by `id`, since a tree may share its parts
        self._start = self._expression(rule)

    def text(self) -> str:
        lines = [
            # Forcing lets llguidance tokenise a literal itself, and it then fails on one that
            # spells a special token.
            '%llguidance {"no_forcing": true}',
            f"start: {self._start}",
            *(f"{head}: {body}" for body, head in self._definitions.items()),
        ]
        members = {_member("lark_grammar", "\n".join(lines)): "output", **self._inner}
        text = ",".join(f'{{"name":"{name}",{member}}}' for member, name in members.items())
        size = len(text.encode())
        if size > MAX_GRAMMAR_BYTES:
            raise ValueError(f"its {size} bytes are over the limit of {MAX_GRAMMAR_BYTES}")
        return f"[{text}]"

    def _expression(self, rule: Rule) -> str:
        if id(rule) not in self._expressions:
            self._expressions[id(rule)] = self._write(rule)
        return self._expressions[id(rule)]

    def _write(self, rule: Rule) -> str:
        match rule:
            case Json(schema):
                self.schemas.append(rule)
                return self._refer("json_schema", _for_llguidance(schema))
            case Ebnf():
                return self._written(rule)
            case JsonString(inner):
                return self._written(inner, quoted=True)
            case Regex(pattern):
                return _regex(pattern)
            case Choice(options):
                # One terminal: as separate ones, a long list would overflow the parser's rows.
                return self._define("CHOICE", _alternatives([json.dumps(o) for o in options]))
            case Text(text):
                return " ".join(self._literal(text)) or '""'
            case Space():
                return f"/{_WHITESPACE}/?"
            case Until(marker):
                first, *rest = self._literal(marker)
                lazy = "[lazy]" if first.startswith('"') else ""
                return " ".join([self._define("until", f"{_ANY_TEXT} {first}", lazy), *rest])
            case Repeat(part, least, most):
                once = self._define("part", self._expression(part))
                return f"{once}{{{least},{'' if most is None else most}}}"
            case Series():
                return " ".join(self._series(list(rule.parts))) or '""'
            case OneOf():
                return self._define("one", _alternatives([self._expression(p) for p in rule.parts]))

    def _series(self, parts: list[Rule]) -> Iterator[str]:
        while parts:
            part = parts.pop(0)
            closing = self._literal(parts[0].text) if parts and isinstance(parts[0], Text) else []
            if isinstance(part, Regex | Ebnf) and closing and closing[0].startswith('"'):
                del parts[0]
                yield self._written(part, end=json.loads(closing[0]))
                yield from closing[1:]
            else:
                yield self._expression(part)

    def _written(self, rule: Regex | Ebnf, quoted: bool = False, end: str = "") -> str:
        text = rule.text if isinstance(rule, Ebnf) else f"start: {_regex(rule.pattern)}"
        return self._refer("written", msgspec.to_builtins(Written(text, quoted, end)))

    def _define(self, kind: str, body: str, attributes: str = "") -> str:
        # The comment keeps equal bodies of different kinds apart.
        head = f"{kind}_{len(self._definitions)}{attributes}"
        return self._definitions.setdefault(f"{body} // {kind}", head).removesuffix(attributes)

    def _refer(self, kind: str, content: object) -> str:
        return "@" + self._inner.setdefault(_member(kind, content), f"part_{len(self._inner)}")

    def _literal(self, text: str) -> list[str]:
        present = sorted((each for each in self._markers if each in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [
            f"<[{self._markers[piece]}]>" if piece in self._markers else json.dumps(piece)
            for piece in pieces
            if piece
        ]


def _member(key: str, value: object) -> str:
    compact = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return f'"{key}":{compact}'


def _regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # regex_to_lark would drop it in silence
        raise ValueError("the regex ends in a lone backslash")
    # Line breaks and tabs stay as they are: escaped, they would count under the flag x.
    pieces = re.split(r"(?<!\\)([\t\r\n]+)", pattern)
    pieces[::2] = [regex_to_lark(piece, use_ascii="dw") for piece in pieces[::2]]
    return f"/{''.join(pieces)}/" if pattern else '""'


def _alternatives(expressions: list[str]) -> str:
    if not expressions:
        raise ValueError("there is nothing to choose from")
    return " | ".join(expressions)


def _for_llguidance(schema: Mapping[str, Any] | bool) -> dict[str, Any]:
    fields = {"allOf": [schema]} if isinstance(schema, bool) else schema
    given: object = fields.get("x-guidance", {})
    if not isinstance(given, Mapping):
        raise ValueError("x-guidance must be an object")
    fields, exclusive = restated(enforceable(fields)[0] if given.get("lenient") else fields)
    # Otherwise \u00 can only become a control character, and a model that meant é writes one.
    options = {"json_allow_general_unicode_escapes": True, **given}
    options["whitespace_pattern"] = _bounded_whitespace(given)
    if options["whitespace_pattern"] is None:
        options["whitespace_flexible"] = False
    if exclusive:
        options["coerce_one_of"] = True
    return fields | {"x-guidance": options}


def _bounded_whitespace(options: Mapping[str, Any]) -> str | None:
    """The pattern of a run of whitespace, or None for compact JSON."""
    pattern = options.get("whitespace_pattern")
    if options.get("whitespace_flexible") is False or pattern == "":
        return None
    if pattern is None:
        return _WHITESPACE
    if not isinstance(pattern, str) or not (run := _WHITESPACE_RUN.fullmatch(pattern)):
        raise ValueError(
            "whitespace_pattern must be one class of whitespace with a count, such as [ \\n]{0,4}"
        )
    allowed = "".join(each for each in " \t\n\r" if re.fullmatch(run["set"], each))
    counts = {"": "1", "?": "1"}.get(run["count"], run["count"].strip("{}*+"))
    most = min(int(counts.split(",")[-1] or MAX_WHITESPACE), MAX_WHITESPACE)
    return f"[{allowed}]{{1,{most}}}" if most else None


def _reason(error: str, schemas: Sequence[Json]) -> str:
    """llguidance does not say where in a schema the fault lies."""
    for each in schemas:
        if not isinstance(each.schema, bool) and (reason := explain(each.schema, error, each.name)):
            return reason
    if "grammar.symbols.len()" in error:
        return "it is too large"
    return error.replace("<non-verbose/>", "").strip()[:_MAX_MESSAGE]
