"""A client's grammar accepts the same texts inside a JSON string, or before a tag, as alone."""

import itertools
import json
import re

import pytest

from kvmesh.cluster.errors import RequestError
from kvmesh.router.grammar import compiler as g
from kvmesh.router.grammar.lark_tree import _COMMON
from tests.support.grammars import Language

CLOSE = "\n</parameter>\n"
EDITS = r"""
// A patch language, with lines of free text.
start: opening edit+ closing
opening: "== Start" LF
closing: "== Stop" LF?
?edit: create
     | remove   # by name
create: "== New " path LF line+
remove: "== Drop " path LF
path: /(.+)/
line: ("+" | " ") /(.*)/ LF -> text
%import common.LF
"""
EDIT = '== Start\n== New a b.py\n+print("é\\n")\t# \\\n+\n== Drop "x"\n== Stop'
LISTS = r"""
start: item
item: "[" [item ("," item)*] "]" | ESCAPED_STRING | NUM | "say" /.*/ "\n"
%import common (ESCAPED_STRING, WS)
%import common.INT -> NUM
%ignore WS
"""


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return Language(tmp_path_factory.mktemp("marked"), ["</tool_call>"])


def quoted(inner):
    rule = g.Series(g.Text('{"input": '), g.JsonString(inner), g.Text("}"))
    return rule, lambda text: json.dumps({"input": text}, ensure_ascii=False)


def bare(inner):
    rule = g.Series(g.Text("<parameter=input>\n"), inner, g.Text(f"{CLOSE}</tool_call>"))
    return rule, lambda text: f"<parameter=input>\n{text}{CLOSE}</tool_call>"


@pytest.mark.parametrize("place", [quoted, bare])
@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        (g.Ebnf(EDITS), [EDIT, EDIT + "\n"], ["", EDIT + "\n\n", EDIT.replace("+p", "p")]),
        (
            g.Ebnf(LISTS),
            ['[ "a\\"",\n\t"b" ,[12]]', '[say "x"\t\\\n,1]'],
            ["[1 2]", '["a]', "[[]", "[say a\nb\n]"],
        ),
        (g.Ebnf('start: "a"i "0".."9" ~ 2..3 "\\""{2}'), ['A12""', 'a123""'], ['a1""', 'a12"']),
        (g.Ebnf('start: A\nA: /[a"\\n]+/ & ~/(?s:.*)""(?s:.*)/'), ['a"\n"'], ['a""', "b"]),
        (g.Ebnf("start: A\nA: ~/a/"), ['"\\', ""], ["a"]),
        (g.Ebnf('start: "a" "b"\n%ignore " "'), ["ab", "a  b"], ["a\nb"]),
        (g.Ebnf('root ::= [^x]+ "\\n" [a-z]+ "s"'), ['"\n\ncats'], ["x\ncats"]),
        (g.Ebnf('root ::= "(" root ")" | "\\""'), ['(("))'], ['((")']),
        (g.Regex(r"(?s).*"), ["", 'a\n"\\\x01\x7f🙂\n'], []),
        (g.Regex(""), [""], ["a"]),
    ],
)
def test_a_grammar_keeps_its_meaning(language, place, inner, good, bad):
    rule, write = place(inner)
    assert [text for text in good + bad if language.can_draw(rule, write(text))] == good


@pytest.mark.parametrize(
    "pattern",
    [
        r'^[^"]*"$',
        r"\s+\S?|\\n",
        r"(?i)n\n.{2}",
        r"(?i:N)n*?/",
        r"(?P<x>[]\\\n]|\x22){1,2}\W",
        r"(?s:.)[\t-#]+",
        "(?x) n + \\n  # a comment\n [/n]",
    ],
)
@pytest.mark.slow
def test_a_quoted_regex_agrees_with_python(language, pattern):
    rule = g.JsonString(g.Regex(pattern))
    texts = ["".join(t) for size in range(5) for t in itertools.product('nN"\\\n/', repeat=size)]
    fresh = language.matcher(rule)

    def accepted(text):
        matcher = fresh.deep_copy()
        ids = language.tokenizer.encode(json.dumps(text)).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert expected
    assert [text for text in texts if accepted(text)] == expected


def test_only_valid_json_is_accepted(language):
    rule = g.JsonString(g.Regex(r"(?is).*"))
    broken = ['"\n"', '"a"b"', '"\\"', '"\\N"', '"\\x41"', '"a', "a"]
    assert [text for text in broken if language.accepts(rule, text)] == []


@pytest.mark.parametrize("name", _COMMON)
def test_larks_common_terminals_mean_what_they_mean_to_llguidance(language, name):
    inner = g.Ebnf(f"start: {name}\n%import common.{name}")
    texts = ["7", "-7", "+.5e3", "1.", "e-1", "f", "Z", "_a1", "ab", '"\\""', " \t", "\r", "\n"]
    texts += ["\r\n\n", "# a", "// a", "-- a", "/* a **/", "/* */ */"]
    alone = [text for text in texts if language.accepts(inner, text)]
    assert alone
    assert [t for t in texts if language.accepts(g.JsonString(inner), json.dumps(t))] == alone


def test_llguidances_own_additions_work_bare_and_are_refused_in_a_string(language):
    inner = g.Ebnf('start: "n=" %json {"type": "boolean"}')
    rule, write = bare(inner)
    assert language.can_draw(rule, write("n=true"))
    with pytest.raises(RequestError, match=r"%json.*JSON string"):
        language.matcher(g.JsonString(inner))


@pytest.mark.parametrize("place", [quoted, bare])
@pytest.mark.parametrize(
    ("inner", "cause"), [(g.Regex("(a"), "unclosed"), (g.Ebnf("start: missing"), "missing")]
)
def test_a_bad_grammar_keeps_its_message(language, place, inner, cause):
    with pytest.raises(RequestError, match=cause):
        language.matcher(place(inner)[0])
