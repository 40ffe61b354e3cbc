import pytest

from tests.support.following import split_log


@pytest.fixture(scope="session")
def conn_log(input_directory):
    """The header and the records of a conn.log with a port scan from 10.0.1.66."""
    return split_log((input_directory / "today.log").read_text())
