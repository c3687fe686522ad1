"""Reads a YAML or JSON file of settings. Each parser gets the bytes, and finds their encoding."""

import codecs
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from kvmesh.cluster.errors import StartupError

T = TypeVar("T")

_TAG = "tag:yaml.org,2002:"
_BLANK = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16
# Two things that libyaml refuses, and that are in no value: tabs that begin a blank line or a
# comment, and the no-break space that text copied from a page may have after a setting's name.
_IDLE_TABS = re.compile(rb"(?m)^\t[ \t]*(?=#[ -~]|#?\r?$)")
_COPIED_SPACE = re.compile(rb"(?m)^((?:\xef\xbb\xbf)?[\w-]+:)\xc2\xa0")


class _Loader(yaml.CSafeLoader):
    """On libyaml, which takes a tab between tokens. It makes the types that JSON has."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


# To PyYAML, 1e6 is text and 2024-07-26 is a date.
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"-?\d+\.?\d*[eE][-+]?\d+$"), "-0123456789"
)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)


def read_settings(file: Path) -> list[tuple[Any, Any]]:
    return _read(file, _read_json if file.suffix.lower() == ".json" else _read_yaml)


def read_entries(file: Path) -> list[dict[str, Any]]:
    """A file that is a list of mappings. JSON is YAML too."""
    return _read(file, _read_list)


def _read_list(data: bytes) -> list[dict[str, Any]]:
    documents = [each for each in _documents(data) if each.value != ""]
    items = [item for each in documents for item in each.value if isinstance(item, yaml.Node)]
    lists = all(isinstance(each, yaml.SequenceNode) for each in documents)
    if not (documents and lists and all(isinstance(item, yaml.MappingNode) for item in items)):
        raise ValueError("expected a list, each of whose entries begins like `- name: ...`")
    return [_entry(item) for item in items if isinstance(item, yaml.MappingNode)]


def _documents(data: bytes) -> Iterable[yaml.Node]:
    return yaml.compose_all(_COPIED_SPACE.sub(rb"\1 ", _IDLE_TABS.sub(b"", data)), _Loader)


def _read(file: Path, parse: Callable[[bytes], T]) -> T:
    try:
        data = file.read_bytes()
        if not data.strip(_BLANK):  # more likely a failed copy than a wish for every default
            raise StartupError(f"{file} is empty")
        return parse(data)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise StartupError(f"{file}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        # libyaml puts the end of the file on a line of its own.
        lines = data.splitlines()
        line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
        tabbed = lines[line - 1].lstrip(b" ").startswith(b"\t")
        problem = "indent with spaces, not tabs" if tabbed else error.problem
        raise StartupError(f"{file}, line {line}: not valid YAML: {problem}") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        position = error.start if isinstance(error, UnicodeDecodeError) else error.position
        line = data.count(b"\n", 0, position) + 1
        raise StartupError(
            f"{file}, line {line}: not valid UTF-8 text ({error.reason}); save the file as UTF-8"
        ) from None
    except ValueError as error:
        raise StartupError(f"{file}: {error}") from None


def _read_json(data: bytes) -> list[tuple[Any, Any]]:
    document = json.loads(data, object_pairs_hook=_once)
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object of settings")
    return list(document.items())


def _read_yaml(data: bytes) -> list[tuple[Any, Any]]:
    pairs = []
    for document in _documents(data):
        if document.value == "":
            continue
        if not isinstance(document, yaml.MappingNode):
            raise ValueError("expected one `setting: value` on each line")
        pairs += _settings(document)
    return pairs


def _settings(mapping: yaml.MappingNode) -> list[tuple[Any, Any]]:
    _Loader("").flatten_mapping(mapping)  # takes in what `<<` merges
    return [
        (key.value, _entries(node) if key.value == "models" else _value(node))
        for key, node in mapping.value
    ]


def _entries(node: yaml.Node) -> Any:
    if not isinstance(node, yaml.SequenceNode):
        return _value(node)
    return [
        _entry(item) if isinstance(item, yaml.MappingNode) else _value(item) for item in node.value
    ]


def _entry(node: yaml.MappingNode) -> dict[str, Any]:
    _once((str(key.value), None) for key, _ in node.value)
    return dict(_settings(node))


def _value(node: yaml.Node) -> Any:
    """Text, as from a flag, so a revision like 0123456 is no number. Only a mapping has types."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == f"{_TAG}null" else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return _Loader("").construct_document(node)


def _once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} is set twice")
        found[key] = value
    return found
