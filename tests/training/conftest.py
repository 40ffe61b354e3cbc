import pytest

from rnn_adv.datasets import simulated_kdd


@pytest.fixture(scope="package")
def new_frame():
    """Records from the distribution of `train_frame` that no fixture was trained on."""
    return simulated_kdd.simulate_records(6000, 9)
