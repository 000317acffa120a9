"""A GBNF grammar keeps its language on the way to llguidance, whose lexer is greedy."""

import itertools
import random

import pytest
from llguidance import LLTokenizer

from common.grammars.kinds import GrammarError, grammar_of, start_matcher
from tests.support.checkpoints import byte_level_tokenizer

LONGEST = 5


@pytest.fixture(scope="module")
def accepts():
    vocabulary = LLTokenizer(byte_level_tokenizer().backend_tokenizer.to_str(), eos_token=0)

    def accepted(grammar, texts):
        start = start_matcher(vocabulary, grammar_of("ebnf_grammar", grammar, vocabulary))
        matchers = {text: start.deep_copy() for text in texts}
        return {
            text
            for text, one in matchers.items()
            if one.consume_tokens(vocabulary.tokenize_str(text)) and one.is_accepting()
        }

    return accepted


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= w "ing"\nw ::= [a-z]+', ["going", "inging"], ["ing", "go"]),
        ('root ::= "<t>" t "</t>" a\nt ::= .+\na ::= "yes" | "no"', ["<t>a\n</t>no"], ["<t></t>no"]),
        ('root ::= num "." root | "x"\nnum ::= [0-9]+ ("." [0-9]+)?', ["1.x", "1.2.x"], ["1..x"]),
        ('root ::= [a-z] | root "<" root | root "<<" root | "<" root ">"', ["a<<b>", "a<<b"], ["a<<"]),
        (r'root ::= "d\u00e9\u04161\U0001F600\[\x41" [^"\\\u0000-\u001F]', ["déЖ1😀[Aé"], ["déЖ1😀[A\n"]),
        (
            'root ::= start Start 1st{0} "c"?+ # a comment\nstart ::= "#"\nStart ::= [a&&b]\n1st ::= "x"',
            ["#&cc"],
            ["#ax"],
        ),
        (r"root ::= [+--] [a-] [\]^] [^\x00-\uD7FF]{1,}", [",-^\ue000", "+a]🙂🙂"], ["+b]🙂", "+a]a"]),
        ('root ::=\n  "a"\n  | ( "b"\n  "c" ){2,3} |', ["", "a", "bcbc"], ["bc"]),
    ],
)
def test_grammars_as_people_write_them(accepts, grammar, good, bad):
    assert accepts(grammar, good + bad) == set(good)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\n\nb ::= c', "line 3: there is no rule c"),
        ('top ::= "a"', "no rule root"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a', "cannot read"),
        (r'root ::= "\q"', "not an escape"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "counts down"),
        ('root ::= "a")', "unexpected"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_named(grammar, cause):
    with pytest.raises(GrammarError, match=cause):
        grammar_of("ebnf_grammar", grammar, None)


def joined(left, right):
    fitting = [[text for text in right if len(text) + size <= LONGEST] for size in range(LONGEST + 1)]
    return {one + other for one in left for other in fitting[len(one)]}


def drawn_expression(draw, names, depth):
    """Its GBNF, and a function from the rules' short sentences to its own."""
    kind = draw.choice(["text", "set", "call"] + ["pair", "pair", "choice", "repeat"] * 2 * (depth > 0))
    if kind == "text":
        text = "".join(draw.choices("abc", k=draw.randint(0, 3)))
        return f'"{text}"', lambda _: {text}
    if kind == "set":
        letters = draw.sample("abc", 2)
        return f"[{''.join(letters)}]", lambda _: set(letters)
    if kind == "call":
        name = draw.choice(names)
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = (drawn_expression(draw, names, depth - 1) for _ in range(2))
    if kind == "pair":
        return f"{left} {right}", lambda rules: joined(of_left(rules), of_right(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)
    least, most = draw.choice([(0, 1), (0, None), (1, None), (2, 2), (1, 3)])

    def repeated(rules):
        powers = list(itertools.accumulate([of_left(rules)] * (most or LONGEST), joined, initial={""}))
        return set().union(*powers[least:])

    return f"({left}){{{least},{most or ''}}}", repeated


def test_random_grammars_accept_exactly_their_sentences(accepts):
    texts = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product("abc", repeat=size)]
    for seed in range(80):
        draw, names = random.Random(seed), ["root", "x", "y"]
        rules = {
            name: drawn_expression(draw, names[index:] if seed % 2 else names, 3) for index, name in enumerate(names)
        }
        rules["y"] = (
            rules["y"] if seed % 3 == 0 else ("[ab]+", lambda _: {text for text in texts if text and "c" not in text})
        )
        sentences = None
        grown = {name: set() for name in names}
        while grown != sentences:
            sentences, grown = grown, {name: {"c"} | rule(grown) for name, (_, rule) in rules.items()}
        grammar = "\n".join(f'{name} ::= {text} | "c"' for name, (text, _) in rules.items())
        assert accepts(grammar, texts) == sentences["root"], grammar


def test_the_strings_and_numbers_of_a_recursive_grammar_are_left_to_the_lexer():
    grammar = r"""
        root ::= string | number | "[" ws (root ("," ws root)*)? "]" ws
        string ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
        number ::= "-"? [0-9]+ ("." [0-9]+)? ws
        ws ::= ([ \n] ws)?
    """
    rules = [line for line in grammar_of("ebnf_grammar", grammar, None).splitlines() if line.startswith("rule")]
    assert sum(rule.count(",}") for rule in rules) == 1, "only the list's items are repeated by the parser"
