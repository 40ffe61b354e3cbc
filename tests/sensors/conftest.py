import pytest

from tests.support.packets import read_all_events


@pytest.fixture(scope="module")
def write_input(tmp_path_factory):
    """Return a function that writes bytes to one file, and returns its path."""
    path = tmp_path_factory.mktemp("sensor") / "input"

    def write_content(content):
        path.write_bytes(content)
        return path

    return write_content


@pytest.fixture(scope="module")
def read_content(write_input):
    """Return a function from the bytes of a log or capture to its events, counts and errors."""
    return lambda content: read_all_events(write_input(content))
