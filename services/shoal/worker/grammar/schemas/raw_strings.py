"""What a schema asks of a string that is written without quotes or escapes, as a Lark terminal."""

from llguidance import regex_to_lark

from shoal.common.call_syntax.lark_syntax import lark_string
from shoal.worker.grammar.schemas import formats, probes
from shoal.worker.grammar.schemas.patterns import as_whole_match
from shoal.worker.grammar.schemas.shapes import Shape


def raw_string_conditions(shape: Shape) -> tuple[list[str], list[str]]:
    """Expressions that the string must each match, and the keywords that they leave unenforced."""
    if shape.values is not None:
        return [f"({' | '.join(lark_string(each) for each in shape.values if isinstance(each, str))})"], []
    conditions, gaps = [], []
    least, most = shape.bounds("minLength", "maxLength")
    if least or most is not None:
        conditions.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    patterns: list[tuple[str, str | None]] = [("pattern", each) for each in shape.every("pattern")]
    patterns += [("format", formats.PATTERNS.get(each)) for each in shape.every("format")]
    for keyword, pattern in patterns:
        # As in llguidance's own JSON strings, \d and \w are ASCII.
        expression = "" if pattern is None else f"/{regex_to_lark(as_whole_match(pattern), 'dw')}/"
        if expression and probes.lark_compiles(f"start: {expression}"):
            conditions.append(expression)
        else:
            gaps.append(keyword)
    return conditions, gaps
