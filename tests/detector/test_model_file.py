import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv import Detector, InputError
from rnn_adv.detector import model_file

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_saved_model_is_the_same_detector(hardened, input_directory, test_frame):
    loaded = Detector.load(input_directory / "hardened.model")
    assert loaded.schema == hardened.schema
    assert loaded.detect(test_frame, explain=True).equals(hardened.detect(test_frame, explain=True))


def test_behavior_scorers_round_trip(standard, hardened, test_frame, tmp_path):
    scorers = {"pair": replace(hardened.scorer, threshold=1.25)}
    model_file.save_model(tmp_path / "m", standard.scorer, {}, standard.training_hashes, scorers)
    loaded = model_file.load_model(tmp_path / "m").behavior_scorers
    assert (list(loaded), loaded["pair"].threshold) == (["pair"], 1.25)
    assert np.array_equal(
        loaded["pair"].compute_scores(hardened.read(test_frame)), hardened.detect(test_frame)["score"]
    )


def test_format_1_gives_its_released_scores_before_and_after_saving_as_format_2(tmp_path):
    expected, detector = pl.read_csv(FIXTURES / "format-1.csv"), Detector.load(FIXTURES / "format-1.model")
    assert "blur" in detector.training["recipe"]  # a setting that `Recipe` no longer has
    results = detector.detect(expected, explain=True)
    assert results["prediction"].equals(expected["prediction"])
    np.testing.assert_allclose(results["score"], expected["score"], atol=1e-4)
    detector.save(tmp_path / "m")
    assert read_model_file(tmp_path / "m")[0]["format"] == 2
    assert Detector.load(tmp_path / "m").detect(expected, explain=True).equals(results)


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_any_truncation_or_flipped_bit_is_detected(standard, input_directory, tmp_path_factory, position, is_truncated):
    content, path = (
        bytearray((input_directory / "standard.model").read_bytes()),
        tmp_path_factory.getbasetemp() / "damaged.model",
    )
    offset = int(position**3 * len(content))
    content[offset] ^= 0x10
    path.write_bytes(content[:offset] if is_truncated else content)
    with pytest.raises(InputError, match=r"damaged\.model: .*damaged"):
        Detector.load(path)


def read_model_file(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["rnn-adv"]), file.get_tensors()


def rewrite_model(source, target, change):
    """Write a copy of the model `source` whose content is changed and whose checksum is correct."""
    description, tensors = read_model_file(source)
    del tensors["sha256"]
    change(description, tensors)
    text = json.dumps(description)
    safetensors.numpy.save_file(
        tensors | {"sha256": model_file.compute_checksum(text, tensors)}, target, {"rnn-adv": text}
    )
    return target


def test_a_newer_format_asks_for_an_upgrade(cli, standard, input_directory, tmp_path):
    newer = rewrite_model(
        input_directory / "standard.model", tmp_path / "m", lambda description, _: description.update(format=3)
    )
    cli("evaluate", newer, input_directory / "test.csv").assert_refused("format 3", "upgrade")


@given(st.data())
def test_a_modified_model_is_refused_or_gives_finite_scores(
    hardened, input_directory, test_frame, tmp_path_factory, data
):
    invalid_values = st.sampled_from([None, -1, 0, 3, 1e300, "x", [], ["a", "a"], {}, {"a": 1}, True, float("nan")])

    def modify_content(description, tensors):
        if data.draw(st.booleans()):
            name = data.draw(st.sampled_from(sorted(tensors)))
            changes = [
                lambda t: t[1:],
                lambda t: t.T.copy(),
                np.zeros_like,
                np.negative,
                np.ravel,
                lambda t: t * np.nan,
                lambda t: t * 1e30,
            ]
            with np.errstate(all="ignore"):
                tensors[name] = data.draw(st.sampled_from(changes))(tensors[name])
            return
        node = description
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
                node[key] = data.draw(invalid_values)
                return
            node = node[key]

    path = rewrite_model(
        input_directory / "hardened.model", tmp_path_factory.getbasetemp() / "modified.model", modify_content
    )
    try:
        results = Detector.load(path).detect(test_frame[:9], explain=True)
    except InputError:
        return
    assert results["score"].is_finite().all()


@pytest.mark.parametrize("name", ["hardened", "site"])
def test_onnx_gives_the_same_scores(name, request, cli, input_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    detector = request.getfixturevalue(name)
    assert cli("export", input_directory / f"{name}.model", "-o", tmp_path / "m.onnx").status == 0
    frame = detector.read(input_directory / ("today.log" if name == "site" else "test.csv")).frame()
    unusual = frame[:2].with_columns(
        pl.col(pl.String).str.replace("tcp|udp", "sctp"), pl.col("duration") * 10**9 + 10**9
    )
    frame = pl.concat([frame, unusual])
    feeds = {column.name: column.to_numpy().astype(object if column.dtype == pl.String else float) for column in frame}
    score, alert, prediction = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["score", "alert", "prediction"], feeds
    )
    expected = detector.detect(frame)
    np.testing.assert_allclose(score, expected["score"], atol=2e-4)
    assert (alert.tolist(), prediction.tolist()) == (expected["alert"].to_list(), expected["prediction"].to_list())


def test_the_shipped_detector_is_hardened_and_detects_floods(test_frame):
    detector = Detector.load("nsl-kdd")
    assert (detector.training["recipe"]["name"], detector.training["records"], detector.model.sizes[0]) == (
        "hardened",
        125_973,
        122,
    )
    assert detector.detect(test_frame.filter(label="neptune"))["alert"].mean() > 0.95
