"""The printer's text means what the loop IR does, however its lines break."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kogc.codegen.printer import WIDTH, lines_of
from kogc.ir.axes import Axis
from kogc.ir.code import Assign, Binary, Call, Conditional, Element, Leave, Prefix, call, returning, total
from kogc.ir.index import flatten, split, variable

OPERATORS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "%": ast.Mod, "<": ast.Lt, "==": ast.Eq}
expressions = st.recursive(
    st.sampled_from(["x", "a_long_name_from_the_spec_0"]),
    lambda inner: st.one_of(
        st.builds(Binary, inner, st.sampled_from(list(OPERATORS)), inner),
        st.builds(Element, inner, inner),
        st.builds(Call, st.just("f"), st.tuples(inner, inner)),
    ),
    max_leaves=40,
)


def parsed(node):
    """Python groups these operators as C++ does, but for chains of comparisons, which the printer never writes."""
    signs = {kind: sign for sign, kind in OPERATORS.items()}
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return Binary(parsed(left), signs[type(op)], parsed(right))
        case ast.Subscript(array, index):
            return Element(parsed(array), parsed(index))
        case ast.Call(function, arguments):
            return call(function.id, *map(parsed, arguments))
    return node.id


@settings(derandomize=True, deadline=None, database=None)
@given(expressions)
def test_an_expression_reads_back_as_itself(expression):
    lines = list(lines_of([call("g", expression)], 8))
    assert max(map(len, lines)) <= WIDTH + 40
    assert parsed(ast.parse("\n".join(lines).strip()).body[0].value) == call("g", expression)


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (total("a", total("b", "c"), "d"), "a + (b + c) + d"),
        (Element(Prefix("(T*)", total("a", "b")), 0), "((T*)(a + b))[0]"),
        (Binary(Conditional(Binary("a", "<", 1), "b", "c"), "*", "d"), "(a < 1 ? b : c) * d"),
        (returning("u32 i", [], "i"), "[&](u32 i) { return i; }"),
    ],
)
def test_parentheses_stand_only_where_they_matter(expression, text):
    assert list(lines_of([Leave("return", expression)])) == [f"return {text};"]


def test_an_index_is_spelt_out():
    rows, columns = Axis("row", 3), Axis("column", 4)
    transposed = flatten((columns, rows), split(variable("i", 12), (rows, columns)))
    assert list(lines_of([Assign(Element("y", "i"), Element("x", transposed))])) == ["y[i] = x[i % 4 * 3 + i / 4];"]
