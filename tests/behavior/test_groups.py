import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from rnn_adv.behavior.groups import aggregate_groups, count_group_rows, index_groups

SCHEMA = {"address": pl.UInt128, "port": pl.UInt16, "size": pl.UInt32, "is_local": pl.Boolean}
ADDRESSES = st.sampled_from([0, 1, 1 << 64, (1 << 64) + 1, 1 << 127])


@given(st.lists(st.tuples(ADDRESSES, st.integers(0, 3), st.integers(0, 1000), st.booleans()), max_size=70))
def test_groups_equal_those_of_polars(rows):
    frame, keys = pl.DataFrame(rows, SCHEMA, orient="row"), ("address", "port")
    indices = index_groups(frame, *keys)
    expected = frame.group_by(keys, maintain_order=True).agg(pl.col("size").sum(), pl.col("is_local").max())
    assert aggregate_groups(frame, indices, keys=keys, sums=("size",), maxima=("is_local",)).rows() == expected.rows()
    assert np.array_equal(count_group_rows(indices), frame.select(pl.len().over(keys)).to_series()[: len(rows)])
