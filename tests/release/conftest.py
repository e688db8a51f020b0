"""These test what `./dev release` has put in dist/, and skip what is not there, unless the whole release is made."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "tests/package")]


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="a missing artefact is a failure")


@pytest.fixture(scope="session")
def artefact(pytestconfig):
    lack = pytest.fail if pytestconfig.getoption("whole") else pytest.skip

    def find(pattern):
        found = sorted((ROOT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)
        return found[-1] if found else lack(f"dist/ has no {pattern}")

    return find
