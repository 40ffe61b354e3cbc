"""A real Dask scheduler and workers, as child processes on the loopback interface."""

import json
import operator
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rnn_adv import InputError, audit
from rnn_adv.compute import cluster
from rnn_adv.compute.cluster import run_jobs
from rnn_adv.studies import run_study
from tests.support.following import split_log
from tests.support.waiting import wait_until

pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT", 0.5)
    monkeypatch.setattr(cluster, "POLL_INTERVAL", 0.05)


@pytest.fixture
def scheduler(tmp_path):
    """Yield the scheduler's process and its address."""
    path = tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *options, "--scheduler-file", path]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: path.exists() and path.read_text().endswith("}"))
            yield process, json.loads(path.read_text())["address"]
        finally:
            process.kill()


def start_worker(address, *options):
    options += ("--nthreads", "1", "--no-nanny", "--no-dashboard", "--host", "127.0.0.1")
    return subprocess.Popen([sys.executable, "-m", "distributed.cli.dask_worker", address, *options])


def test_a_closed_port_is_reported(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 0.3)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot connect to a Dask scheduler"):
            list(run_jobs(abs, [1], f"tcp://127.0.0.1:{reserved.getsockname()[1]}"))


def test_job_errors_propagate_and_the_loss_of_the_last_worker_is_reported(scheduler):
    from distributed import Client

    _, address = scheduler
    with start_worker(address) as worker:
        try:
            with Client(address, set_as_default=False) as client:
                client.wait_for_workers(1, timeout=120)
            assert list(run_jobs(operator.neg, range(7), address)) == [0, -1, -2, -3, -4, -5, -6]
            with pytest.raises(FileNotFoundError):
                list(run_jobs(open, ["/absent/file"], address))
            results = run_jobs(time.sleep, [1, 600], address)
            assert next(results) is None  # a job may take longer than WORKER_TIMEOUT
        finally:
            worker.kill()
    with pytest.raises(InputError, match=r"had no workers for 0\.5 seconds"):
        next(results)


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGKILL, "lost the connection"), (signal.SIGSTOP, "did not respond for 2 ")]
)
def test_a_lost_scheduler_is_reported(scheduler, monkeypatch, signal_number, message):
    process, address = scheduler
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT", 600)
    monkeypatch.setattr(cluster, "SCHEDULER_TIMEOUT", 2)

    def generate_jobs():
        yield 1
        threading.Timer(0.3, process.send_signal, [signal_number]).start()

    with pytest.raises(InputError, match=message):
        list(run_jobs(abs, generate_jobs(), address))


@pytest.fixture(scope="module")
def two_workers():
    """Yield a client of a real scheduler, and its worker processes by name."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local,
        Client(local, set_as_default=False) as client,
    ):
        workers = {name: start_worker(local.scheduler_address, "--name", name) for name in ("first", "second")}
        try:
            client.wait_for_workers(2, timeout=120)
            yield client, workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


def test_a_cluster_gives_the_same_detections_and_audit(
    two_workers, cli, site, standard, input_directory, test_frame, tmp_path
):
    address = two_workers[0].scheduler.address
    header, records = split_log((input_directory / "today.log").read_text())
    for part in range(3):
        (tmp_path / f"{part}.log").write_text(header + "".join(records[300 * part :][:300]))
    tables = [input_directory / "test.csv", input_directory / "train.csv", "--all", "--format", "csv"]
    for model, arguments in (("site", [tmp_path]), ("incident-site", [tmp_path]), ("standard", tables)):
        command = ["detect", input_directory / f"{model}.model", *arguments]
        local, remote = cli(*command), cli(*command, "--scheduler", address)
        assert (remote.status, remote.out) == (0, local.out)
        assert local.out
    cli("detect", input_directory / "site.model", tmp_path / "absent", "--scheduler", address).assert_refused("absent")
    local, remote = (audit(standard, test_frame[:60], "sparse", 1, scheduler=each) for each in (None, address))
    assert local.results == remote.results
    assert local.evasions.equals(remote.evasions)


def test_a_study_on_a_cluster_survives_a_killed_worker(two_workers, tmp_path):
    client, workers = two_workers
    options = {"seeds": 2, "data": "simulated", "tiny": True}
    first_address = next(key for key, each in client.scheduler_info()["workers"].items() if each["name"] == "first")
    with ThreadPoolExecutor(1) as executor:
        remote = executor.submit(run_study, "depth", tmp_path / "remote", scheduler=client.scheduler.address, **options)
        wait_until(lambda: client.processing()[first_address])
        workers["first"].kill()
        assert remote.result()["runs"] == run_study("depth", tmp_path / "local", **options)["runs"]
