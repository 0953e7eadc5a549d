"""GBNF and Lark grammars that a request brings."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from runtime_host.chat import Grammar, RequestError
from runtime_host.chat.schemas import constraint_rule
from support.grammars import judge, matcher_for
from support.servers import SHARED_DATA
from support.text_models import END

SAMPLES = {
    "arithmetic": ("a+( 1 *b2 )=  7\nx=y\n", "a+=1\n"),
    "c": ("int f(int n){int integer = n*2;/* a */if(n<=1){return g(n, 2);}else{returned = 1;}}", "int f({}"),
    "chess": ("1. e4 e5\n2. Nf3 Nc6\n3. O-O-O exd8=Q#\n", "1. e9 e5\n2. Nf3 Nc6\n"),
    "english": ("It's [fine], \\ isn't\tit?", "café"),
    "japanese": ("こんにちは 世界。", "hello"),
    "json": ('{"a": [1, -2.5e3, {"b\\u00e9": null}],\n  "c": "é\\n"}', "[1]"),
    "json_arr": ('[\n{"a": 1},\n [true, "x"]\n]', "[1]"),
    "list": ("- one\n- two é\n", "- one\n-\n"),
}


def rule_for(source):
    return constraint_rule(Grammar(grammar=source, param="grammar"))


@pytest.mark.parametrize("name", SAMPLES)
def test_the_grammars_published_with_llama_cpp_work(name):
    if not (path := SHARED_DATA / "gbnf" / f"{name}.gbnf").exists():
        pytest.skip("llama.cpp's grammars are not beside this checkout")
    accepts, (good, bad) = judge(rule_for(path.read_text())), SAMPLES[name]
    assert accepts(good)
    assert not accepts(bad)


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ('root ::= word "b"\nword ::= [a-b]+', "[ab]+b"),
        ('root ::= "a" "b-" | "ab" "]"', r"ab-|ab\]"),
        ('# A comment\n  root ::= start\n  start ::= "a"\n    | Start # another\n  Start ::= "b"{2,3}', "a|b{2,3}"),
        (r'root ::= "\u0061" [\x62\]]? "\]"{0} .', r"a[b\]]?(?s:.)"),
        (r"root ::= [a\-b]{2} | [^a\n-]", r"[ab-]{2}|[b\]]"),
        ('root ::= | "a" root', "a*"),
        ('root ::= (list "b")+\nlist ::= "-" list | "a" "b"*', "(-*ab+)+"),
        ('root ::= root "-" word "b" | "]"\nword ::= [ab]*', r"\](-[ab]*b)*"),
    ],
)
def test_gbnf_matches_the_same_texts_as_an_equivalent_regular_expression(source, pattern):
    accepts = judge(rule_for(source))
    for text in ("".join(letters) for size in range(5) for letters in itertools.product("ab-]\n", repeat=size)):
        assert accepts(text) == bool(re.fullmatch(pattern, text)), text


def test_a_lark_grammar_keeps_its_own_names_and_whitespace_inside_a_larger_one():
    inner = rule_for('?start: "(" start* ")" // No line break follows.\n%ignore " "  // }')
    accepts = judge(f'"<" r0 ">"\nr0: {inner}')
    assert accepts("<(( ) ())>")
    assert not accepts("<(()>")


def test_a_grammar_that_forces_endless_text_gives_its_masks():
    matcher = matcher_for(rule_for('root ::= "a" root'))
    assert matcher.consume_tokens(list(b"aaa"))
    assert matcher.compute_ff_tokens() == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('answer ::= "a"', "root is not defined"),
        ("root ::= other", "other is not defined"),
        ('root ::= "a', 'unclosed "'),
        ('root ::= ("a"', r"\( with no \)"),
        (r'root ::= "\q"', "escape"),
        ('root ::= "a"{x}', "not a count"),
        ("root ::= [z-a]", "as GBNF"),
        ("root ::= " + "(" * 5000, "nested"),
        ("just words", "as Lark"),
        ('start: "a"\n}\nother: %lark {\nstart: "b"', "as Lark"),
        ("start: a\na[max_tokens=3]: /.*/", "max_tokens"),
        ("start: T0\n" + "".join(f'T{n}: "a" T{n + 1}\n' for n in range(50000)) + 'T50000: "b"', "as Lark"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(source, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        rule_for(source)
    assert (refusal.value.status, refusal.value.param) == (400, "grammar")


@pytest.mark.parametrize(
    "source", ['root ::= "(" root* ")" | "yes"', 'start: "(" start* ")" | "yes"\n%ignore " "'], ids=["GBNF", "Lark"]
)
def test_a_grammar_holds_the_answer_after_a_thought_and_leaves_calls_open(family, source):
    fields = {"constraint": {"type": "grammar", "grammar": source}, "reasoning_effort": "high"}
    tokenizer = LLTokenizer(family.tokenizer.backend_tokenizer.to_str(), eos_token=END)
    first = LLMatcher(tokenizer, family.grammar(**fields), log_level=0)

    def accepts(*calls, **parts):
        matcher, reply = first.deep_copy(), family.reply(*calls, reasoning="Hm.", **parts, **fields)
        return matcher.consume_tokens(family.vocabulary.encode(reply)) and matcher.is_accepting()

    assert accepts(content="(yes())")
    assert accepts(("weather", {"city": "Oslo"}))
    assert not accepts(content="(no)")
