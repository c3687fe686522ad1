"""A schema is enforced to the end, or refused by its property's name, or relaxed if it may be."""

import json
from datetime import date, datetime, time
from enum import Enum
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import UUID4, Base64Str, BaseModel, Field, TypeAdapter, create_model

from kvmesh.cluster.errors import RequestError
from kvmesh.router.grammar import compiler as g
from kvmesh.router.grammar.schemas import enforceable
from tests.support.grammars import Language

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
UUID = "123e4567-e89b-42d3-a456-426614174000"


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return Language(tmp_path_factory.mktemp("plain"))


def record(**properties):
    return {"type": "object", "properties": properties}


def drawn(language, schema, values):
    return [value for value in values if language.can_draw(g.Json(schema), json.dumps(value))]


NAMES = ["".join(letters) for letters in product("abcdefghijk", repeat=3)]
TAGGED = [record(note=STRING, tag={"const": name}) | {"required": ["tag"]} for name in NAMES]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (record(**dict.fromkeys(NAMES[:500], STRING)), {"aaa": "", NAMES[499]: ""}, {"aaa": 1}),
        (record(**dict.fromkeys(NAMES, True)), {"aab": 1, "kkk": 2, "other": 3}, []),
        ({"items": {"anyOf": TAGGED[:600]}}, [{"note": "a", "tag": "abc"}], [{"tag": "z"}]),
        ({"items": {"pattern": r"^(.{1,80}\n?){1,10}$"}}, ["One line\nand the next"], [""]),
    ],
    ids=["500 optional properties", "the densest", "a wide union", "nested repeats"],
)
def test_a_wide_schema_is_enforced_to_the_end(language, schema, good, bad):
    assert drawn(language, schema, [good, bad]) == [good]


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Old(BaseModel):
    version: Literal[1]


class New(BaseModel):
    version: Literal[2]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (UUID4, [UUID], [UUID.replace("-4", "-1"), "text"]),
        (date, ["2024-02-29", "2000-02-29", "2023-12-31"], ["2023-02-29", "1900-02-29"]),
        (date, ["0001-01-30", "2023-02-28"], ["0000-01-01", "2023-04-31", "2023-02-30"]),
        (datetime, ["2023-11-30T23:59:59.5+01:00"], ["2023-01-01T12:00:60Z", "2023-01-01"]),
        (time, ["12:00:00Z"], ["24:00:00Z", "12:00:60Z"]),
        (Path, ["/tmp/a b"], [1]),
        (bytes, ["any text"], [None]),
        (Base64Str, ["aGk=", ""], ["aGk", "a b="]),
        (dict[Literal["a", "b"], int], [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "x"}]),
        (dict[Literal["a"], int], [{"a": 1}], [{"b": 1}]),
        (dict[Size, list[int]], [{"large": [1]}], [{"huge": [1]}, {"large": 1}]),
        (Annotated[set[str], Field(max_length=1)], [["a"]], [["a", "a"]]),
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [-(10**18), 7], [2**63, -(2**64)]),
        (Annotated[Cat | Dog, Field(discriminator="kind")], [{"kind": "dog"}], [{}]),
        (Annotated[Old | New, Field(discriminator="version")], [{"version": 2}], [{"version": 3}]),
    ],
)
def test_pydantics_types_give_what_pydantic_accepts(language, annotation, good, bad):
    schema = create_model("Answer", field=annotation).model_json_schema()
    values = [{"field": value} for value in good + bad]
    assert [value["field"] for value in drawn(language, schema, values)] == good
    for value in good:
        TypeAdapter(annotation).validate_json(json.dumps(value))
    assert enforceable(schema) == (schema, [])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        record(a={"anyOf": [{"not": {}}, INTEGER]}),
        record(a=INTEGER | {"format": "int32", "deprecated": True, "x-order": 1, "examples": [1]}),
        record(a={"$ref": "#/components/schemas/A"})
        | {"components": {"schemas": {"A": INTEGER | {"uniqueItems": False}}}},
        record(a=INTEGER, uniqueItems=STRING | {"maxLength": 2**53 - 1, "minLength": 1.0}),
        record(a=INTEGER) | {"$schema": "http://json-schema.org/schema#"},
        record(a=INTEGER | {"description": "x" * g.MAX_GRAMMAR_BYTES}),
    ],
)
def test_words_that_only_describe_are_neither_refused_nor_counted(language, schema):
    assert drawn(language, schema, [{"a": 1}, {"a": "text"}]) == [{"a": 1}]
    assert enforceable(schema) == (schema, [])


COUNTED = record(a=INTEGER, b=INTEGER, c=INTEGER)
OVERLAPPING = {"patternProperties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
# A property's schema, the words that go, a value that is then allowed, and one that still is not.
GAPS = [
    (TypeAdapter(set[str]).json_schema(), "uniqueItems", ["a", "a"], [1]),
    (COUNTED | {"propertyNames": {"pattern": "^[a-c]$"}}, "propertyNames", {"d": 1}, {"a": "x"}),
    (STRING | {"pattern": "^(?!x)", "maxLength": 3}, "pattern", "xyz", "long"),
    (STRING | {"pattern": r"(a)\1", "format": "date"}, "pattern", "2020-01-01", "aa"),
    ({"type": "number", "multipleOf": 1e-12, "minimum": 1}, "multipleOf", 1.5, 0),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1, "a"),
    (STRING | {"not": {"const": "a"}}, "not", "a", 1),
    (COUNTED | {"minProperties": 2}, "minProperties", {}, {"a": "x"}),
    (COUNTED | {"dependentRequired": {"a": ["b"]}}, "dependentRequired", {"a": 1}, {"b": "x"}),
    (COUNTED | OVERLAPPING, "patternProperties additionalProperties", {"ab": 1}, {"a": "x"}),
    (COUNTED | {"required": True}, "required", {}, 1),
    ({"type": "int", "enum": [1, 2]}, "type", 1, 3),
    (INTEGER | {"$ref": "#/$defs/gone"}, "$ref", 1, "a"),
    (INTEGER | {"$ref": "other.json"}, "$ref", 1, "a"),
]


@pytest.mark.parametrize(("inner", "words"), [gap[:2] for gap in GAPS])
def test_a_refusal_names_the_property_and_the_way_out(language, inner, words):
    schema = record(fine=STRING, properties={"$ref": "#/$defs/Part"})
    schema["$defs"] = {"Part": record(tags=inner)}
    with pytest.raises(RequestError) as refused:
        language.compiler.compile(g.Json(schema, "the tool 'find'"), "tools")
    message = refused.value.message
    assert f"in the tool 'find', {words.split()[0]} of the property 'tags' (#/$defs/Part" in message
    way_out = '"x-guidance": {"lenient": true}'
    assert way_out in message
    assert drawn(language, schema | json.loads(f"{{{way_out}}}"), [{}, {"fine": 1}]) == [{}]


@pytest.mark.parametrize(("inner", "words", "good", "bad"), GAPS)
def test_a_relaxed_schema_enforces_all_the_rest(language, inner, words, good, bad):
    schema = record(tags=inner)
    before = json.dumps(schema)
    relaxed, dropped = enforceable(schema)
    assert (dropped, json.dumps(schema)) == (sorted(words.split()), before)
    assert drawn(language, relaxed, [{"tags": good}, {"tags": bad}]) == [{"tags": good}]


@pytest.mark.parametrize("pattern", [r"^(.{1,200}\n?){1,100}$", "[a-m].{40}$"])
def test_a_pattern_that_would_fail_in_mid_output_is_refused_at_once(language, pattern):
    schema = record(text=STRING | {"pattern": pattern})
    with pytest.raises(RequestError, match="pattern of the property 'text'"):
        language.compiler.compile(g.Json(schema), "field")
    lenient = schema | {"x-guidance": {"lenient": True}}
    assert drawn(language, lenient, [{"text": ""}, {"text": 1}]) == [{"text": ""}]


def test_a_count_that_would_stall_the_batch_is_refused_at_once(language):
    def one_of(count):
        named = record(**dict.fromkeys(NAMES[:count], True))
        return record(some=named | {"minProperties": 1, "additionalProperties": False})

    values = [{"some": {"aab": 1}}, {"some": {}}]
    assert drawn(language, one_of(44), values) == values[:1]
    with pytest.raises(RequestError, match="minProperties of the property 'some'"):
        language.compiler.compile(g.Json(one_of(45)), "field")
    assert drawn(language, one_of(45) | {"x-guidance": {"lenient": True}}, values) == values


def test_a_schema_too_deep_to_read_is_cut_off(language):
    schema = INTEGER
    for _ in range(2000):
        schema = {"type": "array", "items": schema}
    relaxed, dropped = enforceable(schema)
    assert dropped and drawn(language, relaxed, [[[]], [[1]]]) == [[[]]]


KEYS = st.sampled_from(["a", "b"])
SCALARS = st.sampled_from([None, True, 0, 1, 1.5, "", "a", "b"])
VALUES = [None, True, 0, 1, 1.5, "", "a", "b", [], [1], [1, 1], ["a"], {}]
VALUES += [{key: value} for key in "ab" for value in (1, "a", "b")] + [{"a": "a", "b": 1}]
TYPES = st.sampled_from(["object", "object", "string", "integer", "number", "array"])


def schemas_of(inner):
    some = st.lists(inner, min_size=2, max_size=3)
    words = [
        st.fixed_dictionaries({word: values})
        for word, values in {
            "type": TYPES,
            "properties": st.dictionaries(KEYS, inner),
            "required": st.lists(KEYS, unique=True),
            "additionalProperties": inner,
            "propertyNames": st.sampled_from([{"const": "a"}, {"maxLength": 0}, STRING]),
            "minProperties": st.integers(1, 2),
            "maxProperties": st.integers(0, 2),
            "items": inner,
            "uniqueItems": st.booleans(),
            "not": inner,
            "oneOf": some,
            "anyOf": some,
            "allOf": some,
        }.items()
    ]
    parts = st.lists(st.one_of(words), min_size=1, max_size=4)
    return parts.map(lambda each: {word: value for part in each for word, value in part.items()})


LEAVES = st.booleans() | SCALARS.map(lambda v: {"const": v}) | TYPES.map(lambda t: {"type": t})
SCHEMAS = schemas_of(st.recursive(LEAVES, schemas_of, max_leaves=8))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(SCHEMAS)
@pytest.mark.slow
def test_restating_allows_no_more_and_relaxing_no_less(language, schema):
    def valid(schema):
        return {json.dumps(v) for v in VALUES if Draft202012Validator(schema).is_valid(v)}

    def allowed(schema):
        """None if it is refused for a word, not for having no values."""
        try:
            fresh = language.matcher(g.Json(schema))
        except RequestError as error:
            return set() if "nsatisfiable" in error.message else None
        texts = {text: language.tokenizer.encode(text).ids for text in map(json.dumps, VALUES)}
        matchers = {text: fresh.deep_copy() for text in texts}
        return {t for t, m in matchers.items() if m.consume_tokens(texts[t]) and m.is_accepting()}

    assert (allowed(schema) or set()) <= valid(schema)
    relaxed, dropped = enforceable(schema)
    assert valid(schema) <= valid(relaxed)
    assert allowed(relaxed) is not None
    assert dropped or relaxed == schema
