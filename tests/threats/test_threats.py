from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import Detector, Encoder, InputError, Threat, audit, read
from rnn_adv.datasets import NSL_KDD
from rnn_adv.datasets.flows import FLOWS, SERVICES
from rnn_adv.models.scorer import Scorer
from rnn_adv.schema import Records
from rnn_adv.threats.feasible_set import FeasibleSet
from rnn_adv.threats.validator import find_schema_violations, find_violations
from tests.support.threat_cases import (
    TINY,
    create_linear_model,
    create_tiny_case,
    draw_threats,
    enumerate_tiny_records,
    find_reachable,
)

THREAT = Threat(
    fields={"bytes": "raise", "packets": {"by": 1}, "port": {"switch": {"a": ["c"]}}, "bit": "free"},
    classes={"Scan": {"share": "lower"}},
    budget=2,
)


@pytest.mark.parametrize(
    ("label", "changed", "reason"),
    [
        ("Flood", [4, 2, 0, 0, 0.5, 2], None),
        ("Flood", [2, 2, 2, 0, 0.5, 1], None),
        ("Scan", [2, 2, 0, 0, 0.25, 1], None),
        ("attack", [2, 2, 0, 0, 0.25, 1], None),
        ("Flood", [2, 2, 0, 0, 0.25, 1], "share may not change this way"),
        ("Scan", [2, 2, 0, 0, 0.3, 1], "share may not change this way"),
        ("Flood", [1, 2, 0, 0, 0.5, 0.5], "bytes may not change this way"),
        ("Flood", [2.5, 2, 0, 0, 0.5, 1.25], "bytes may not change this way"),
        ("Flood", [2, 4, 0, 0, 0.5, 0.5], "packets may not change this way"),
        ("Flood", [2, 2, 1, 0, 0.5, 1], "port may not change this way"),
        ("Flood", [2, 2, 0, 0.5, 0.5, 1], "bit may not change this way"),
        ("Flood", [2, 2, 0, np.nan, 0.5, 1], "bit may not change this way"),
        ("Flood", [4, 2, 0, 0, 0.5, 1], "size does not follow its formula"),
        ("Flood", [2, 2, 0, 0, 0.5, 2], "size does not follow its formula"),
        ("Flood", [5, 2, 0, 0, 0.5, 2.5], "bytes <= 2 * packets"),
        ("Flood", [2, 2, 2, 1, 0.5, 1], "port != 'c' or bit == 0"),
        ("Flood", [3, 3, 0, 1, 0.5, 1], "over budget"),
    ],
)
def test_the_validator_names_each_violation(label, changed, reason):
    original = Records(TINY, np.array([[2, 2, 0, 0, 0.5, 1]]), np.ones(1), np.zeros(1, int), (label,))
    assert list(find_violations(original, np.array([changed], float), THREAT, create_tiny_case(0)[0].encoder)) == [
        reason
    ] * bool(reason)


def test_schema_violations_name_types_and_rules(test_frame):
    records = read(test_frame.filter(protocol_type="icmp")[:1])
    values = records.values.copy()
    values[0, [0, 24]] = 3, 0.005
    assert set(find_schema_violations(records.with_values(values))) == {
        "serror_rate is not of its type and range",
        NSL_KDD.rules[2],
    }


@given(draw_threats(), st.integers(0, 99), st.sampled_from(["nearest", "away"]))
def test_every_projection_passes_the_validator(threat, seed, rounding):
    scorer, records = create_tiny_case(seed)
    proposals = np.random.default_rng(seed).choice(
        [np.nan, np.inf, -3, 0, 0.3, 1, 1.6, 2, 3.5, 9], records.values.shape
    )
    assert (
        find_violations(
            records,
            FeasibleSet.from_records(records, threat, scorer.encoder).project(proposals, rounding),
            threat,
            scorer.encoder,
        )
        == {}
    )


@given(draw_threats(), st.integers(0, 99))
def test_a_feasible_set_holds_all_that_the_validator_allows(threat, seed):
    scorer, records = create_tiny_case(seed, rows=8)
    rows, points = np.nonzero(find_reachable(records, threat, scorer.encoder))
    feasible_set, values = (
        FeasibleSet.from_records(records, threat, scorer.encoder)[rows],
        enumerate_tiny_records()[points],
    )
    assert np.array_equal(feasible_set.project(values), values)
    box, x = feasible_set.encode_box(), scorer.encoder.encode_values(values)
    assert np.all((box.low <= x) & (x <= box.high))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[fields]\nsrc_byte = "raise"', ["src_byte", "did you mean 'src_bytes'"]),
        ("[fields]\ncount = { min = 9, max = 2 }", ["count", "min (9) is above max (2)"]),
        ("[fields]\ncount = { min = 900 }", ["count", "outside its range"]),
        ('[fields]\ncount = { direction = "fixed", by = 2 }', ["count", "fixed field"]),
        ('[fields]\ncount = "up"', ["count.direction"]),
        ("[fields]\ncount = { mx = 2 }", ["count.mx", "no such setting"]),
        ('[fields]\nservice = "raise"', ["service is a category"]),
        ('[fields]\nservice = { switch = ["htp"] }', ["htp", "did you mean 'http'"]),
        ('[classes.Dos]\ncount = "raise"', ["Dos"]),
        ('relations = ["cont <= 3"]', ["cont", "did you mean 'count'"]),
        ('relations = ["count + 1"]', ["must be a comparison"]),
        ("""relations = ["__import__('os').getcwd() == 1"]""", ["not supported"]),
        ('[fields]\ncount = "raise"\n[derived]\ncount = "srv_count"', ["count is derived"]),
        ('[derived]\ncount = "srv_count"\nsrv_count = "count"', ["must be listed before"]),
        ("budget = 1.5", ["counts fields"]),
        ("budget = 1", ["frees no field"]),
        ("[fields]\ncount = { by = 0 }\nservice = { switch = [] }", ["frees no field"]),
        ("budget = ", ["Invalid value"]),
    ],
)
def test_a_bad_threat_file_is_named_with_its_fault(cli, standard, input_directory, tmp_path, content, words):
    (tmp_path / "t.toml").write_text(content)
    outcome = cli(
        "audit",
        input_directory / "standard.model",
        input_directory / "test.csv",
        "--threat",
        tmp_path / "t.toml",
        "-o",
        tmp_path / "out",
    )
    outcome.assert_refused("t.toml", *words)


def test_a_threat_file_equals_the_same_threat_in_python(tmp_path):
    text = 'name = "custom"\nbudget = 2\n[fields]\nbytes = "Raise"\n'
    text += 'packets = { by = 1 }\nport.switch.a = ["c"]\nbit = "free"\n[classes.Scan]\nshare = "lower"'
    (tmp_path / "t.toml").write_text(text, "utf-8-sig")
    assert Threat.load(tmp_path / "t.toml") == THREAT
    with pytest.raises(InputError, match="declares no realistic threat"):
        Threat.realistic(TINY)


def test_the_default_threat_frees_the_categories_of_a_table_without_numbers():
    rows = [
        {"proto": p, "state": s, "label": "attack" if p == "udp" else "normal"} for p in ("tcp", "udp") for s in "ab"
    ]
    result = audit(lambda table: table["proto"] == "udp", rows * 5, curve=False)
    assert result.verdicts["changes"].to_list() == ["proto udp -> tcp"] * 10
    with pytest.raises(InputError, match="frees no field"):
        audit(lambda table: table["proto"] == "udp", rows * 5, "sparse")


@pytest.mark.parametrize("is_format_1", [False, True])
def test_the_attacker_chooses_the_port_of_a_flow(is_format_1):
    stored = {"fields": {name: limits for name, limits in FLOWS.realistic["fields"].items() if name != "port_class"}}
    schema = replace(FLOWS, realistic=stored) if is_format_1 else FLOWS
    values = np.ones((3, len(FLOWS.fields)))
    values[:, :2] = [0, SERVICES.index("registered-port")], [2, 0], [0, SERVICES.index("https")]
    records = Records(schema, values, np.arange(1, 4), np.array([0, 0, 1]), ("attack", "Benign"))
    encoder = Encoder.fit(records)
    # Only the input of `https` counts, and it outweighs the attack's bias.
    is_https = np.array(encoder.flat_encoder.schema.names) == "port_class=https"
    scorer = Scorer(encoder, create_linear_model(np.outer(is_https, [2, 0]), [0, 1]), ("Benign", "Attack"))
    result = audit(Detector(scorer), records, curve=False)
    assert result.verdicts["changes"].to_list() == ["port_class registered-port -> https", None]  # ICMP has no port
    assert result.results["coverage"]["free"]["port_class"] == f"{len(SERVICES)} categories"
    assert "resp_pkts" in result.results["coverage"]["fixed"]
