import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.models.interval_program import assemble_program, propagate_boxes
from rnn_adv.schema import Field, Schema
from rnn_adv.schema.expressions import parse_expression
from rnn_adv.threats.algebra import clamp_to_field, evaluate_term
from tests.support.threat_cases import TINY, enumerate_tiny_records

SCHEMA = Schema(name="terms", fields=(*TINY.fields[:-1], Field("size", low=-np.inf, blank=7.0)))
_terms = st.recursive(
    st.sampled_from(["bytes", "packets", "share", "old(bytes)", "0", "2", "-1.5"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "min({}, {})", "max({}, {})",
             "floor({})", "where({} < {}, {}, 1)", "where(not {} == {} or port == 'b', 3, {})"]
        ),
        inner, inner, inner,
    ),
    max_leaves=8,
)  # fmt: skip


def sample_boxes(seed):
    """Return low ends, inner points, high ends and starts; a third of the boxes are single points."""
    grid = enumerate_tiny_records()
    drawn = grid[np.random.default_rng(seed).integers(0, len(grid), (4, 300))]
    low, inside, high = np.sort(drawn[:3], 0)
    low[:100] = high[:100] = inside[:100]
    return low, inside, high, drawn[3]


@given(_terms, st.integers(0, 99))
def test_a_formulas_range_encloses_its_values_and_is_exact_at_a_point(text, seed):
    low, inside, high, start = sample_boxes(seed)
    term = parse_expression(text, SCHEMA.fields_by_name, condition=False)
    propagate_boxes(assemble_program(SCHEMA, {5: term}, []), low, high, start)
    has_changed = np.any((inside != start)[:, [SCHEMA.field_index[name] for name in term.fields]], 1)
    computed = clamp_to_field(evaluate_term(term, SCHEMA, inside, start), SCHEMA.fields[5])
    expected = np.where(has_changed, computed, start[:, 5])
    assert np.all((low[:, 5] <= expected) & (expected <= high[:, 5]))
    is_finite = np.abs(expected[:100]) < 1e30
    assert np.mean((low[:100, 5] == high[:100, 5])[is_finite]) == 1 or not is_finite.any()


@given(_terms, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), _terms, st.integers(0, 99))
def test_a_rule_is_possible_in_every_box_that_holds_a_solution(left, operator, right, seed):
    low, inside, high, start = sample_boxes(seed)
    rule = parse_expression(f"{left} {operator} {right}", SCHEMA.fields_by_name, condition=True)
    is_possible = propagate_boxes(assemble_program(SCHEMA, {}, [rule]), low, high, start)[:, 0]
    holds = evaluate_term(rule, SCHEMA, inside, start)
    assert is_possible[holds].all()
    assert np.array_equal(is_possible[:100], holds[:100])


def test_a_divisor_that_rounds_to_zero_may_have_either_sign():
    schema = Schema(name="zero", fields=(Field("b", low=-1), Field("rate", high=1000)))
    program = assemble_program(
        schema, {1: parse_expression("1 / round(b)", schema.fields_by_name, condition=False)}, []
    )
    low, high = np.array([[-0.4, 0]]), np.array([[0.4, 0]])
    propagate_boxes(program, low, high, np.array([[1.0, 1]]))
    assert (low[0, 1], high[0, 1]) == (0, 1000)
