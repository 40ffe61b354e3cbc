import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder

from rnn_adv import Encoder, read
from rnn_adv.schema import Field, Records, Schema

numbers = st.floats(-1e30, 1e30) | st.integers(0, 3)


def create_column(values, scale="log"):
    schema = Schema(name="one", fields=(Field("x", low=-np.inf, scale=scale),))
    return Records(schema, np.array(values, float)[:, None], np.arange(len(values)))


@given(
    st.lists(numbers, min_size=1, max_size=80),
    st.lists(numbers, min_size=1),
    st.sampled_from(["minmax", "log", "quantile"]),
    st.sampled_from(["log", "linear"]),
    st.sampled_from([0, 100]),
)
def test_every_scale_increases_within_the_unit_interval(training_values, test_values, scaling, scale, headroom):
    encoder = Encoder.fit(create_column(training_values, scale), scaling, headroom)
    values = np.sort([*training_values, *test_values, -np.inf, np.inf, *encoder.knots[0]])
    x = encoder.encode(create_column(values, scale))[:, 0]
    assert (x[0], x[-1]) == (0, 1)
    assert np.all(np.diff(x) >= 0)
    np.testing.assert_allclose(x, encoder.scale_column(0, values.astype(np.float32)), atol=1e-6)


def test_min_max_and_one_hot_agree_with_scikit_learn(train_frame):
    features, encoder = train_frame.drop("label"), Encoder.fit(read(train_frame), "minmax")
    steps = [
        (OneHotEncoder(sparse_output=False) if kind == pl.String else MinMaxScaler(), [name])
        for name, kind in features.schema.items()
    ]
    np.testing.assert_allclose(
        encoder.encode(read(train_frame)), make_column_transformer(*steps).fit_transform(features), atol=1e-6
    )


def test_new_categories_and_values_past_the_training_range(standard, test_frame, caplog):
    unusual = test_frame.head(3).with_columns(
        service=pl.Series(["http", "gemini", "gemini"]), src_bytes=10**15, num_outbound_cmds=7
    )
    x = standard.encode(unusual)
    assert x.shape == (3, standard.encoder.input_count)
    assert np.all((x >= 0) & (x <= 1))
    assert x[:, standard.encoder.field_indices == 2].sum(1).tolist() == [1, 0, 0]
    assert "service: the new value 'gemini' in 2 record(s)" in caplog.text


def test_decoding_inverts_encoding_and_keeps_untouched_fields_exact(standard, train_frame):
    values = standard.read(train_frame[:200]).values
    x = standard.encoder.encode_values(values)
    assert np.array_equal(standard.encoder.decode(x, values), values)
    assert standard.encoder.decode(x, values[::-1]) == pytest.approx(values, rel=1e-5, abs=1e-5)


def test_a_nan_always_alerts(standard, test_frame):
    records = standard.read(test_frame)
    values = records.values.copy()
    values[:, 4] = np.nan
    assert standard.scorer.predict_codes(records.with_values(values)).all()
