"""The JSON reader against the standard library's parser."""

import json
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.readers import json_lines
from rnn_adv.readers.json_lines import JsonLines
from rnn_adv.readers.text import Block

KEYS = st.sampled_from(["a", "b", "é", 'quo"te'])
SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.sampled_from(["", "x", "7"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=6)
LINES = st.dictionaries(KEYS, VALUES).map(json.dumps) | st.sampled_from(["", " ", '{"a":', "[1]", "{}{}", "null"])


def parse_lines(lines, paths, is_numeric=False, dtype=None):
    syntax = JsonLines([], [], 0)
    columns = [syntax.add_column(path, dtype) for path in paths]
    block = Block("".join(line + "\n" for line in lines).encode(), 10)
    (chunk,) = syntax.parse(block, dict.fromkeys(columns, is_numeric))
    return chunk, [chunk.columns[column] for column in columns]


def get_expected_text(value, path):
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None or isinstance(value, str):
        return value
    return "[...]" if isinstance(value, list | dict) else json.dumps(value)


@given(st.lists(LINES, max_size=12), st.lists(st.tuples(KEYS) | st.tuples(KEYS, KEYS), min_size=1, unique=True))
def test_each_line_is_accounted_for_and_each_cell_is_the_text_of_its_value(lines, paths):
    with patch.object(json_lines, "_LINES_PER_BATCH", 3):
        chunk, columns = parse_lines(lines, paths)
    records = {number: json.loads(line) for number, line in enumerate(lines, 10) if line == "{}" or '": ' in line}
    assert chunk.lines.tolist() == list(records)
    assert chunk.skipped.total() == sum(not line.strip() for line in lines)
    assert [number for number, _ in chunk.malformed] == [
        number for number, line in enumerate(lines, 10) if line.strip() and number not in records
    ]
    for path, column in zip(paths, columns, strict=True):
        is_parent = len(path) == 1 and any(len(other) == 2 and other[0] == path[0] for other in paths)
        expected = [
            None if is_parent and isinstance(record.get(path[0]), dict) else get_expected_text(record, path)
            for record in records.values()
        ]
        assert column.to_list() == expected


@pytest.mark.parametrize(
    ("last", "expected"),
    [("4", [1.0, None, 2.5, 4.0]), ('"-"', ["1.0", None, "2.5", "-"]), ("[4]", ["1.0", None, "2.5", "[...]"])],
)
def test_a_numeric_column_becomes_text_if_a_later_value_is_not_a_number(monkeypatch, last, expected):
    monkeypatch.setattr(json_lines, "_LINES_PER_BATCH", 3)
    _, (column,) = parse_lines(['{"a":1}', "{}", '{"a":2.5}', f'{{"a":{last}}}'], [("a",)], is_numeric=True)
    assert column.to_list() == expected


def test_a_list_column_keeps_its_items_in_order(monkeypatch):
    monkeypatch.setattr(json_lines, "_LINES_PER_BATCH", 2)
    lines = ["{}", '{"a":[{"k":"x"},7,{"k":1,"other":2}]}', '{"a":[]}', "{}", '{"a":{"k":"y"}}', "{}"]
    _, (column,) = parse_lines(lines, [("a",)], dtype=pl.List(pl.Struct({"k": pl.String})))
    assert column.to_list() == [None, [{"k": "x"}, {"k": None}, {"k": "1"}], None, None, [{"k": "y"}], None]
