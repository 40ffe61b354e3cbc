"""An inferred schema keeps the useful columns, excludes the misleading ones, and reads its own input."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import InputError, read
from rnn_adv.datasets import NSL_KDD
from rnn_adv.loading.records import load_records
from rnn_adv.loading.training_data import select_benign_records
from rnn_adv.schema.storage import load_schema
from tests.support.table_formats import number_columns

ROW_COUNT = 120
IS_ATTACK = np.arange(ROW_COUNT) % 3 == 0
SIZES = np.random.default_rng(0).permutation(ROW_COUNT) * 7


def build_frame(**columns):
    return pl.DataFrame({"size": SIZES, "verdict": np.where(IS_ATTACK, "attack", "normal"), **columns})


def replace_cells(cells, **replacements):
    """Return `cells` as strings. A keyword such as `row_5` replaces the cell with that index."""
    return [replacements.get(f"row_{index}", str(cell)) for index, cell in enumerate(cells)]


@pytest.mark.parametrize("values", [("refused", "done"), (1, 0), (22, 443), (True, False)], ids=str)
def test_a_perfect_predictor_is_a_feature(values, caplog):
    assert read(build_frame(flag=np.where(IS_ATTACK, *values))).schema.names == ("size", "flag")
    assert "flag alone predicts the label" in caplog.text


def test_a_perfect_predictor_gives_a_working_model(cli, tmp_path):
    build_frame(flag=np.where(IS_ATTACK, "refused", "done")).write_csv(path := tmp_path / "flows.csv")
    assert cli("train", path, "-o", tmp_path / "model", "--recipe", "standard", "--epochs", 2).status == 0
    metrics = json.loads(cli("evaluate", tmp_path / "model", path, "--json").out)
    assert (metrics["detection"], metrics["false_alarms"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "values"),
    [("is_bad", (1, 0)), ("truth", ("x", "o")), ("remark", ("Scan", "Benign")), ("detailed-label", ("scan", "-"))],
)
def test_a_second_label_is_excluded(name, values):
    assert read(build_frame(**{name: np.where(IS_ATTACK, *values)})).schema.left_out == {name: "a second label"}


def test_a_feature_that_is_only_named_like_a_label_is_kept():
    columns = {"y": SIZES % 5, "outcome": np.where(SIZES % 2, "ok", "reset"), "attack_surface": SIZES / 3}
    assert read(build_frame(**columns)).schema.left_out == {}
    unlabelled = read(pl.DataFrame({"size": SIZES, "category": np.where(SIZES % 2, "web", "mail")}), labelled=False)
    assert (unlabelled.schema.names, unlabelled.labels) == (("size", "category"), None)


MIXED_COLUMNS = {
    "zeros and addresses": (replace_cells([0] * ROW_COUNT, row_5="192.0.2.1", row_70="192.0.2.9"), None),
    "zeros and one address": (replace_cells([0] * ROW_COUNT, row_5="2001:db8::1"), None),
    "zeros and a host name": (replace_cells([0] * ROW_COUNT, row_5="example.org"), "category"),
    "codes and names": (replace_cells(SIZES % 3, row_5="icmp", row_9="icmp"), "category"),
    "numbers and a marker": (replace_cells(SIZES, row_5="unknown", row_9="unknown"), "number"),
    "numbers and spreadsheet errors": (replace_cells(SIZES, row_5="#DIV/0!", row_9="#VALUE!"), "number"),
    "numbers and units": (replace_cells(SIZES, row_5="1.2 M", row_9="3.4 M"), None),
    "text over two lines": (replace_cells(["a"] * ROW_COUNT, row_5="b\nc"), "category"),
}


@pytest.mark.parametrize("case", MIXED_COLUMNS)
def test_a_mixed_column_does_not_make_the_file_unreadable(case, tmp_path):
    cells, expected_kind = MIXED_COLUMNS[case]
    build_frame(extra=cells).write_csv(path := tmp_path / "flows.csv")
    records = read(path, schema_path=tmp_path / "schema.toml")
    assert {field.name: field.kind for field in records.schema.fields}.get("extra") == expected_kind
    assert len(records) == ROW_COUNT
    if expected_kind == "number":
        assert records.frame()["extra"].to_list() == [int(cell) if cell.isdigit() else -1 for cell in cells]
    assert np.array_equal(read(path, tmp_path / "schema.toml").values, records.values)


def test_accounting_negatives_and_hexadecimal_are_numbers():
    frame = build_frame(size=replace_cells(SIZES, row_0="(1,200.5)", row_1="33-", row_2="0xcc09"))
    assert read(frame).frame()["size"][:3].to_list() == [-1200.5, -33, 52233]


def test_a_spreadsheets_serial_dates_are_timestamps():
    assert read(build_frame(when=46082.4 + SIZES / 100)).schema.left_out == {"when": "looks like a timestamp"}


def test_two_stray_quotes_in_a_narrow_table_swallow_no_record(tmp_path):
    (tmp_path / "flows.csv").write_text('size,app,label\n1,"web,normal\n2,dns,attack\n3,web",normal\n4,dns,normal\n')
    with pytest.raises(InputError, match="line 2 has 2 columns"):
        read(tmp_path / "flows.csv")


CELLS = ["0", "1", "2.5", "-7", "", "-", "NaN", "inf", "-inf", "true", "1e40", "tcp", "TCP.", "10.0.0.1", "=1", "a\nb"]


@given(st.lists(st.lists(st.sampled_from(CELLS), min_size=1, max_size=4), min_size=1, max_size=4))
def test_an_inferred_schema_reads_its_own_input(tmp_path_factory, patterns):
    columns = {f"feature {index}": np.resize(pattern, ROW_COUNT) for index, pattern in enumerate(patterns)}
    build_frame(**columns).write_csv(path := tmp_path_factory.getbasetemp() / "mixed.csv")
    records = read(path)
    assert records.frame()["size"].to_list() == SIZES.tolist()
    assert records.is_attack.tolist() == IS_ATTACK.tolist()


def test_a_mistyped_number_is_reported_and_the_schema_is_saved(tmp_path):
    with pytest.raises(InputError, match="row 6, field size: '12o'"):
        read(build_frame(size=replace_cells(SIZES, row_5="12o")), schema_path=tmp_path / "schema.toml")
    assert load_schema(tmp_path / "schema.toml").fields_by_name["size"].kind == "number"


@pytest.mark.parametrize("label", ["", "?", "Unknown", "NeedManualLabel"])
def test_an_undecided_label_is_neither_benign_nor_an_attack(label, caplog):
    frame = build_frame(verdict=replace_cells(np.where(IS_ATTACK, "attack", "normal"), row_4=label))
    records = read(frame)
    assert (records.classes, len(records), 5 in records.rows) == (("normal", "Attack"), ROW_COUNT - 1, False)
    assert f"Left out 1 record(s) labelled {label!r}" in caplog.text
    assert np.flatnonzero(read(frame, labelled=False).is_undecided).tolist() == [4]
    assert len(select_benign_records(read(frame, labelled=False))) == np.sum(~IS_ATTACK)


def test_an_empty_label_can_be_named_as_benign():
    frame = build_frame(verdict=np.where(IS_ATTACK, "scan", ""))
    with pytest.raises(InputError, match="Name one of '', scan with --benign-class"):
        read(frame)
    assert read(frame, benign_class="").is_attack.tolist() == IS_ATTACK.tolist()


def test_every_given_benign_value_is_benign():
    frame = build_frame(verdict=np.resize(["scan", "fine", "backup"], ROW_COUNT))
    assert read(frame, benign_class=["fine", "Backup"]).is_attack.tolist() == IS_ATTACK.tolist()
    with pytest.raises(InputError, match="did you mean 'backup'"):
        read(frame, benign_class=["fine", "bakup"], labelled=False)


@pytest.mark.parametrize("label", ["attack", "1", "DoS"])
def test_records_to_audit_need_no_benign_one(label):
    records = read(build_frame(verdict=[label] * ROW_COUNT), labelled=False)
    assert records.is_attack.all()
    with pytest.raises(InputError, match="every record is labelled as an attack"):
        select_benign_records(records)


def test_columns_of_a_wrapped_model_are_never_dropped():
    frame = build_frame(src_port=SIZES + 1024, is_bad=IS_ATTACK * 1, client=[f"10.0.0.{size % 200}" for size in SIZES])
    schema = read(frame, keep_columns=["size", "Src Port", "client", "verdict", "absent"]).schema
    assert (schema.names, schema.pass_through) == (("size", "src_port", "client"), ("src_port", "client"))


@pytest.mark.parametrize("has_header", [True, False])
def test_columns_outside_a_built_in_schema_pass_through(test_frame, has_header, tmp_path):
    frame = test_frame[:ROW_COUNT].with_columns(difficulty=SIZES)
    frame.write_csv(path := tmp_path / "kdd.csv", include_header=has_header)
    records = read(path, keep_columns=frame.columns)
    assert (records.schema.names, records.schema.pass_through) == ((*NSL_KDD.names, "difficulty"), ("difficulty",))
    assert load_records(path, records.schema).frame().equals(frame.drop("label"))


def test_a_categorical_column_of_integers_stays_categorical():
    frame = pd.DataFrame({"port": pd.Categorical([22, 443, None, 22]), "label": [0, 1, 0, 1]})
    assert read(frame).frame()["port"].to_list() == ["22", "443", "", "22"]


def test_placeholder_names_are_read_like_no_header(tmp_path):
    frame = build_frame(rate=SIZES / 2).select("size", "rate", "verdict")
    records = read(number_columns(frame, "Column"))
    assert records.is_attack.tolist() == IS_ATTACK.tolist()
    frame.write_csv(tmp_path / "bare.csv", include_header=False)
    assert np.array_equal(load_records(tmp_path / "bare.csv", records.schema).values, records.values)


def test_a_space_separated_log_has_its_columns(tmp_path):
    rows = [
        "version srcaddr dstport bytes action",
        "2 192.0.2.1 443 4254 ACCEPT",
        "2 - - - -",
        "2 192.0.2.7 22 40 REJECT",
    ]
    (tmp_path / "vpc.log").write_text("\n".join(rows))
    frame = read(tmp_path / "vpc.log", labelled=False).frame()
    assert frame.drop("version").rows() == [(443, 4254, "ACCEPT"), (-1, -1, "-"), (22, 40, "REJECT")]


@pytest.mark.parametrize("separator", [":", "^", "\x1f"])
@pytest.mark.parametrize("header", [True, False])
def test_an_unknown_separator_is_named_as_the_cause(separator, header, tmp_path):
    build_frame(size=SIZES % 3).write_csv(tmp_path / "flows.txt", separator=separator, include_header=header)
    with pytest.raises(InputError, match="only one column was found; separate columns by"):
        read(tmp_path / "flows.txt", labelled=False)
