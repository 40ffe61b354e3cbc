import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from rnn_adv import Detector
from rnn_adv.cli import console
from rnn_adv.cli.main import run_command
from rnn_adv.datasets import simulated_kdd, simulated_zeek

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("RNN_ADV_DATA", "missing"))
    if not (directory / "manifest.json").exists():
        pytest.skip("RNN_ADV_DATA does not name the directory of public data")
    return directory.absolute()


@pytest.fixture(scope="session")
def train_frame():
    return simulated_kdd.simulate_records(4000)


@pytest.fixture(scope="session")
def test_frame():
    return simulated_kdd.simulate_records(400, test=True)


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory, train_frame, test_frame):
    """Simulated files. Tests must not change them."""
    path = tmp_path_factory.mktemp("simulated")
    train_frame.write_csv(path / "train.csv")
    test_frame.write_csv(path / "test.csv")
    (path / "yesterday.log").write_text(simulated_zeek.simulate_conn_log(6000, 1))
    (path / "today.log").write_text(simulated_zeek.simulate_conn_log(600, 2, scan=300))
    return path


def _save_detector(detector, path):
    detector.save(path)
    return detector


@pytest.fixture(scope="session")
def standard(input_directory, train_frame):
    return _save_detector(Detector.train(train_frame, "standard", epochs=4), input_directory / "standard.model")


@pytest.fixture(scope="session")
def hardened(input_directory, train_frame):
    return _save_detector(Detector.train(train_frame, epochs=6), input_directory / "hardened.model")


@pytest.fixture(scope="session")
def incident_site(input_directory):
    """The whole result of `train --benign`, which reports incidents."""
    detector = Detector.train(input_directory / "yesterday.log", benign=True)
    return _save_detector(detector, input_directory / "incident-site.model")


@pytest.fixture(scope="session")
def site(input_directory, incident_site):
    """Only the flow model of `incident_site`, which reports groups of flows."""
    return _save_detector(replace(incident_site, behavior_scorers={}, baseline=None), input_directory / "site.model")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    def assert_refused(self, *words):
        """Assert exit status 2, and exactly one error line, which contains all `words`."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.status, len(errors)) == (2, 1), self.err
        assert all(str(word) in errors[0] for word in words), errors[0]


@pytest.fixture
def cli(capfd, monkeypatch):
    monkeypatch.setattr(console, "FIRST_LINE_DELAY", math.inf)  # standard error must not depend on the machine's speed

    def run_cli(*arguments):
        capfd.readouterr()
        status = run_command([str(argument) for argument in arguments])
        return CommandResult(status, *capfd.readouterr())

    return run_cli
