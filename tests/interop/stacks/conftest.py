import shutil
from pathlib import Path

import pytest
from packages import Packages


@pytest.fixture(scope="session")
def packages(pytestconfig, stage):
    return Packages(pytestconfig.outside, stage)


@pytest.fixture(scope="session")
def jobs(stage):
    """A copy of jobs/ that the ordinary user can read."""
    source = Path(__file__).with_name("jobs")
    ignore = shutil.ignore_patterns("__pycache__")
    folder = shutil.copytree(source, stage / "jobs", ignore=ignore, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


@pytest.fixture
def hosts(fabric):
    """A fabric of ConnectX cards, for `hosts.start(..., hosts=2)` or `hosts.start(..., host=1)`."""
    fabric.nic = "mlx5"
    return fabric
