import pytest


@pytest.fixture(autouse=True, scope="package")
def require_nfstream():
    pytest.importorskip("nfstream", reason="nfstream has no build for Python 3.15")
