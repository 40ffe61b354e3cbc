"""A damaged threat, schema or allow-list file loads or raises an InputError, and never anything else."""

from contextlib import suppress

import pytest
from hypothesis import given

from rnn_adv import InputError, Threat
from rnn_adv.alerts.allow_list import AllowList
from rnn_adv.datasets import NSL_KDD, UNSW_NB15
from rnn_adv.schema.storage import load_schema, save_schema
from tests.support.damage import EDITS, apply_edits


@pytest.fixture(scope="module")
def write_damaged(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "input"

    def write_content(content, edits):
        path.write_bytes(apply_edits(content, edits))
        return path

    return write_content


@given(edits=EDITS)
def test_threat_files_schema_files_and_allow_lists(write_damaged, tmp_path_factory, edits):
    threat = b"""
        budget = 2
        relations = ["min(count, 3) <= old(hot) or flag in ('S0',)"]
        [fields]
        count = { min = 1 }
        flag.switch = ["SF"]
        [derived]
        hot = "count / 2"
    """
    save_schema(UNSW_NB15, schema := tmp_path_factory.getbasetemp() / "schema.toml")
    assert load_schema(schema) == UNSW_NB15
    with suppress(InputError):
        assert Threat.load(write_damaged(threat, edits)).check_schema(NSL_KDD).name
    with suppress(InputError):
        assert load_schema(write_damaged(schema.read_bytes(), edits)).fields
    with suppress(InputError):
        assert len(AllowList.load(write_damaged(b"src 10.0.0.0/8 port 53-60 udp\n::1\n", edits)).rules) < 20
