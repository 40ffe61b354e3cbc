"""The quirks of each dataset, on synthetic rows."""

import hashlib
import http.server
import json
import threading
from functools import partial

import numpy as np
import polars as pl
import pytest

from rnn_adv import Detector, InputError, Threat, audit, read
from rnn_adv.datasets import CICFLOWMETER, NETFLOW, SCHEMAS, UNSW_NB15, downloads, simulated_kdd
from rnn_adv.progress import subscribe_progress
from rnn_adv.threats.validator import find_schema_violations


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_declarations_are_consistent(schema):
    assert Threat.realistic(schema).check_schema(schema).fields
    assert all(set(schema.names) <= set(layout) for layout in schema.layouts)
    assert set(schema.realistic.get("classes", ())) <= set(schema.classes)


def test_simulated_connections_are_seeded_and_valid():
    frame = simulated_kdd.simulate_records(5000, 3, test=True)
    assert frame.equals(simulated_kdd.simulate_records(5000, 3, test=True))
    assert find_schema_violations(read(frame)) == {}
    assert read(frame).classes == ("Normal", "DoS", "Probe", "R2L", "U2R")


def test_cicids2017_as_published(tmp_path):
    names = [" " + (field.aliases or [field.name])[0].replace("_", " ").title() for field in CICFLOWMETER.fields]
    header = ",".join([" Destination Port", *names, " Fwd Header Length", " Label"]).encode()

    def format_line(label, **cells):
        return ",".join(["80", *(cells.get(name, "2") for name in CICFLOWMETER.names), "2"]).encode() + b"," + label

    dashes = [b"\x96", "\u2013".encode(), "\ufffd".encode(), "\u00ef\u00bf\u00bd".encode(), b"-"]
    rows = [
        format_line(b"BENIGN", flow_bytes_s="NaN", flow_packets_s="Infinity", fwd_init_win_bytes="-1"),
        format_line(b"Botnet", flow_bytes_s=""),
    ]
    (tmp_path / "a.csv").write_bytes(
        b"\r\n".join([header, *rows, *(format_line(b"Web Attack " + dash + b" Sql Injection") for dash in dashes)])
    )
    records = read(tmp_path / "a.csv")
    assert records.classes == ("BENIGN", "Bot", "Web Attack - SQL Injection")
    assert records.get_class_codes(records.classes).tolist() == [0, 1, 2, 2, 2, 2, 2]
    assert records.frame().select("flow_bytes_s", "flow_packets_s", "fwd_init_win_bytes").row(0) == (0, 1e15, -1)


CIC_2018_NAMES = """Flow Duration,Tot Fwd Pkts,Tot Bwd Pkts,TotLen Fwd Pkts,TotLen Bwd Pkts,Fwd Pkt Len Max,
Fwd Pkt Len Min,Fwd Pkt Len Mean,Fwd Pkt Len Std,Bwd Pkt Len Max,Bwd Pkt Len Min,Bwd Pkt Len Mean,Bwd Pkt Len Std,
Flow Byts/s,Flow Pkts/s,Fwd Pkts/s,Bwd Pkts/s,Flow IAT Max,Flow IAT Min,Flow IAT Mean,Flow IAT Std,Fwd IAT Max,
Fwd IAT Min,Fwd IAT Mean,Fwd IAT Std,Bwd IAT Max,Bwd IAT Min,Bwd IAT Mean,Bwd IAT Std,Fwd IAT Tot,Bwd IAT Tot,
Fwd PSH Flags,Bwd PSH Flags,Fwd URG Flags,Bwd URG Flags,Fwd Header Len,Bwd Header Len,Pkt Len Min,Pkt Len Max,
Pkt Len Mean,Pkt Len Std,Pkt Len Var,FIN Flag Cnt,SYN Flag Cnt,RST Flag Cnt,PSH Flag Cnt,ACK Flag Cnt,URG Flag Cnt,
ECE Flag Cnt,CWE Flag Count,Down/Up Ratio,Pkt Size Avg,Fwd Seg Size Avg,Bwd Seg Size Avg,Fwd Byts/b Avg,Fwd Pkts/b Avg,
Fwd Blk Rate Avg,Bwd Byts/b Avg,Bwd Pkts/b Avg,Bwd Blk Rate Avg,Subflow Fwd Pkts,Subflow Fwd Byts,Subflow Bwd Pkts,
Subflow Bwd Byts,Init Fwd Win Byts,Init Bwd Win Byts,Fwd Act Data Pkts,Fwd Seg Size Min,Active Max,Active Min,
Active Mean,Active Std,Idle Max,Idle Min,Idle Mean,Idle Std"""  # in the order of the schema's fields


def build_cic_2018_frame(labels):
    names = CIC_2018_NAMES.replace("\n", "").split(",")
    return pl.DataFrame({"Dst Port": 80, **{name: index for index, name in enumerate(names)}, "Label": labels})


def test_cse_cic_ids2018_has_the_same_fields():
    records = read(build_cic_2018_frame(["Benign", "DoS attacks-Hulk", "DDOS attack-HOIC"]))
    assert (records.schema.name, records.classes) == ("cicflowmeter", ("BENIGN", "DoS Hulk", "DDOS attack-HOIC"))
    assert records.values[0].tolist() == list(range(len(CICFLOWMETER.fields)))


@pytest.mark.parametrize("label", ["NeedManualLabel", "No Label"])
def test_cicflowmeters_placeholder_is_not_an_attack(label):
    assert read(build_cic_2018_frame([label] * 2), labelled=False).labels is None
    with pytest.raises(InputError, match=f"unlabelled: every label is '{label}'"):
        read(build_cic_2018_frame([label] * 2))
    assert read(build_cic_2018_frame(["Benign", label, "Bot"])).rows.tolist() == [1, 3]


@pytest.mark.parametrize("layout", UNSW_NB15.layouts, ids=len)
@pytest.mark.parametrize("header", [True, False])
def test_unsw_nb15_in_both_layouts(layout, header, tmp_path):
    special_cells = {
        "proto": "tcp",
        "service": "-",
        "state": "FIN",
        "sport": "0xcc09",
        "dsport": "-",
        "ct_ftp_cmd": " ",
        "srcip": "10.0.0.1",
    }
    labels = [("", "0"), (" Fuzzers ", "1"), ("Backdoor", "1"), ("Backdoors", "1"), ("Normal", "0"), ("", "1")]
    rows = [",".join([*(special_cells.get(name, "3") for name in layout[:-2]), *pair]) for pair in labels]
    (tmp_path / "a.csv").write_text("\n".join([",".join(layout)] * header + rows))
    records = read(tmp_path / "a.csv")
    assert records.schema.name == "unsw-nb15"
    assert records.get_class_codes(("Normal", "Fuzzers", "Backdoor")).tolist() == [0, 1, 2, 2, 0, -1]
    assert records.frame().select("service", "ct_ftp_cmd", "sbytes").row(0) == ("-", 0, 3)
    assert not {"id", "label", "sttl", "dttl", "ct_state_ttl", "srcip", "sport", "stime"} & set(records.schema.names)


def test_netflow_takes_the_class_column_and_is_named_to_another_model(standard):
    frame = pl.DataFrame(
        {
            "IPV4_SRC_ADDR": ["10.0.0.1"] * 2,
            **dict.fromkeys(NETFLOW.names, 6),
            "Label": [0, 1],
            "Attack": ["Benign", "Theft"],
        }
    )
    assert read(frame).classes == ("Benign", "Theft")
    with pytest.raises(
        InputError, match=r"lacks 40 of the 41 fields of nsl-kdd: duration, .*These are netflow-v2 records"
    ):
        standard.detect(frame)


@pytest.fixture(scope="module")
def own_table():
    rng, count = np.random.default_rng(0), 600
    kind = rng.choice(["fine", "=1+1", "<script>alert(1)</script>"], count)
    return pl.DataFrame(
        {
            "Flow ID": np.arange(count),
            "seen": 1.7e9 + rng.random(count) * 1e5,
            "client": [f"10.0.{i % 7}.{i % 11}" for i in range(count)],
            "Bytes Out": np.rint(rng.lognormal(np.where(kind == "fine", 4, 9))).astype(int),
            "@load $x$": np.where(rng.random(count) < 0.1, np.nan, rng.normal(kind == "=1+1", 0.2)),
            "<b>app</b>": rng.choice(["web", "-2+3", "+cmd"], count),
            "bad": (kind != "fine").astype(int),
            "Kind": kind,
        }
    )


def test_an_unknown_table_is_inferred_saved_and_edited(cli, own_table, tmp_path):
    own_table.write_csv(table := tmp_path / "own.csv")
    train = partial(cli, "train", table, "-o", tmp_path / "m", "--recipe", "standard")
    train().assert_refused("--label")
    train("--label", "knid").assert_refused("did you mean 'Kind'")
    train("--label", "kind").assert_refused("--benign-class", "fine")
    trained = train("--label", "kind", "--benign-class", "Fine", "--save-schema", tmp_path / "s.toml")
    assert "bad: left out (a second label)" in trained.err
    assert Detector.load(tmp_path / "m").schema.names == ("Bytes Out", "@load $x$", "<b>app</b>")
    assert json.loads(cli("evaluate", tmp_path / "m", table, "--json").out)["accuracy"] > 0.9

    (tmp_path / "s.toml").write_text((tmp_path / "s.toml").read_text().replace('scale = "log"', 'scale = "linear"'))
    assert train("--schema", tmp_path / "s.toml").status == 0
    assert Detector.load(tmp_path / "m").schema.fields[0].scale == "linear"
    (tmp_path / "s.toml").write_text((tmp_path / "s.toml").read_text().replace("scale =", "scael ="))
    train("--schema", tmp_path / "s.toml").assert_refused("s.toml", "scael")


def test_users_text_stays_text(cli, own_table, tmp_path):
    detector = Detector.train(own_table, "standard", label="Kind", benign_class="fine", epochs=2)
    detector.save(tmp_path / "m")
    audit(detector, own_table).save(tmp_path)
    assert cli("detect", tmp_path / "m", tmp_path / "evasions.csv", "-o", tmp_path / "none.csv").status == 0
    assert pl.read_csv(tmp_path / "none.csv").is_empty()
    own_table.write_csv(tmp_path / "own.txt")
    cli("detect", tmp_path / "m", tmp_path / "own.txt", "-o", tmp_path / "alerts.csv")
    assert "&lt;script&gt;" in (page := (tmp_path / "report.html").read_text())
    assert "<script" not in page
    for path in tmp_path.rglob("*.csv"):
        frame = pl.read_csv(path, has_header=False, infer_schema=False)
        assert not any(column.str.contains(r"^([=@]|[-+].*[a-df-z+])").any() for column in frame), path
    assert "'=1+1" in (tmp_path / "alerts.csv").read_text()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server whose `good` directory has the file and whose `wrong` directory has another."""
    for name, content in (("good", b"records" * 50_000), ("wrong", b"something else")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "KDDTest+.txt").write_bytes(content)
    monkeypatch.setenv("RNN_ADV_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    digest = hashlib.sha256(b"records" * 50_000).hexdigest()
    yield lambda *names: downloads.Download(
        "nsl-kdd/KDDTest+.txt", digest, tuple(f"http://127.0.0.1:{server.server_port}/{n}/" for n in names)
    )
    server.shutdown()
    server.server_close()


def test_a_download_skips_bad_mirrors_and_shows_progress(mirror):
    reports = []
    with subscribe_progress(lambda *report: reports.append(report)):
        (path,) = downloads.fetch_files(mirror("missing", "wrong", "good"))
    assert path.read_bytes() == b"records" * 50_000
    assert ("Downloading KDDTest+.txt", 350_000, 350_000) in reports


def test_without_a_good_mirror_the_error_says_what_to_put_where(mirror, tmp_path):
    with pytest.raises(InputError, match=rf"Put KDDTest\+.txt in {tmp_path / 'data' / 'nsl-kdd'}"):
        downloads.fetch_files(mirror("wrong", "missing"))
    assert not list((tmp_path / "data").rglob("*.*"))
