"""Requests whose grammars cost a worker far more than their size suggests, one for each kind of cost.

Each function takes a `Client` and returns arguments for its `generate`. They fit any model with a context of
2,048 tokens. A request may succeed or fail, but it must harm no other.
"""

import json
import secrets

AMBIGUOUS = 'start: s\ns: s s | "a"'
ARITHMETIC = 'start: e\ne: e "+" e | e "*" e | "1"'


def _request(**fields):
    return {"prompt": "Go on:", "max_tokens": 2000, "temperature": 1, "seed": 1} | fields


def _never_stop(client):
    return dict.fromkeys(client.get_model().eos_token_ids, -100)


def _new_word():
    """Makes a grammar differ from every earlier one, so that no cache answers for it."""
    return secrets.token_hex(3)


def ambiguous_prefix(client):
    return _request(ebnf=AMBIGUOUS, output_prefix=client.tokenize("a") * 1900)


def arithmetic_prefix(client):
    """What a worker gets when a long answer is moved to it."""
    return _request(ebnf=ARITHMETIC, output_prefix=client.tokenize("1+") * 950)


def ambiguous_answer(client):
    return _request(ebnf=AMBIGUOUS, logit_bias=_never_stop(client))


def ambiguous_completions(client):
    return ambiguous_answer(client) | {"n": 256}


def hidden_ambiguity(client):
    """Rules that match nothing hide the recursion from a look at each rule's first and last symbols."""
    grammar = 'start: s\ns: gap s s gap | "a"\ngap: "b"?'
    return _request(ebnf=grammar, output_prefix=client.tokenize("a") * 1900)


def lexer_states(client):
    """The automaton must remember the last 200 characters, so nearly every token leads to a new state."""
    return _request(regex="(?s:.*)[a-m](?s:.{200})!", logit_bias=_never_stop(client))


def forced_text(client):
    """After its first character, which compiles at once, the grammar forces a billion more."""
    return _request(ebnf="start: /[bc]/ run{1000}\nrun: block{1000}\nblock: /a{999}b/")


def regex_repetition(client):
    return _request(regex=f"{_new_word()}((a{{1000}}){{1000}}){{1000}}")


def regex_optionals(client):
    return _request(regex="a?" * 50_000 + _new_word())


def rule_chain(client):
    """It overflows the compiler's stack."""
    rules = "".join(f'r{number}: "a" r{number + 1}\n' for number in range(25_000))
    return _request(ebnf=f'start: r0\n{rules}r25000: "{_new_word()}"')


def schema_intersections(client):
    """Every pair of alternatives doubles the number of their combinations."""
    pairs = [{"anyOf": [{"required": [f"a{number}"]}, {"required": [f"b{number}"]}]} for number in range(40)]
    return _request(json_schema={"type": "object", "required": [_new_word()], "allOf": pairs})


def schema_alternatives(client):
    """Every two alternatives are compared, to show that they cannot overlap."""
    alternatives = [{"const": _new_word()}, *({"const": str(number)} for number in range(12_000))]
    return _request(json_schema=json.dumps({"oneOf": alternatives}, separators=",:"))


def backtracking_check(client):
    """The grammar cannot hold `not`, so Python's regex engine gets the finished text, and backtracks."""
    return _request(json_schema={"const": "a" * 60 + "!", "not": {"pattern": "^(a+)+$"}})


def reference_check(client):
    """The check of the finished text follows each reference twice, forty deep."""
    twice = {f"r{n}": {"allOf": [{"$ref": f"#/$defs/r{n + 1}"}] * 2} for n in range(40)}
    unreachable = {"const": 1, "not": {"$ref": "#/$defs/r0"}, "$defs": twice | {"r40": {"multipleOf": 1}}}
    return _request(json_schema=unreachable)


def huge_choices(client):
    return _request(choices=[secrets.token_hex(26) for _ in range(10_000)])


def rewritten_schemas(client):
    """Shoal itself reads and rewrites each of these schemas, in Python."""
    return _request(ebnf=f'start: "{_new_word()}"' + ' %json {"format":"date"}' * 21_000)


def rewritten_gbnf(client):
    """The same for each character of a GBNF grammar."""
    return _request(ebnf=f'root ::= "{_new_word()}" [{"a" * 500_000}]', max_tokens=20)


HOSTILE_GRAMMARS = {
    make.__name__: make
    for make in (
        ambiguous_prefix,
        arithmetic_prefix,
        ambiguous_answer,
        ambiguous_completions,
        hidden_ambiguity,
        lexer_states,
        forced_text,
        regex_repetition,
        regex_optionals,
        rule_chain,
        schema_intersections,
        schema_alternatives,
        backtracking_check,
        reference_check,
        huge_choices,
        rewritten_schemas,
        rewritten_gbnf,
    )
}
