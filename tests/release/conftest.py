"""These test what `./dev release` has put in dist/, and skip what is not there."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "tests/package")]


@pytest.fixture(scope="session")
def artefact():
    def find(pattern):
        found = sorted((ROOT / "dist").glob(pattern), key=lambda path: path.stat().st_mtime)
        return found[-1] if found else pytest.skip(f"dist/ has no {pattern}")

    return find
