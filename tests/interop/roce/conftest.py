import contextlib
import os
import shutil
from pathlib import Path

import pytest
from cluster import Cluster
from harness import ordinary_user

from bench.hosts import Network, NetworkError

SUITES = ["verbs", "cm", "mlx5", "efa", "network"]


@pytest.fixture(scope="session")
def suites(stage):
    """A folder with our own test programs."""
    build = Path(os.environ.get("ANYVERBS_BUILD", "build/release"))
    folder = stage / "suites"
    folder.mkdir()
    for name in SUITES:
        Path(shutil.copy(build / f"tests/{name}/{name}-tests", folder)).chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def new_cluster(new_fabric, suites):
    try:
        Network(1500, ordinary_user()).close()
    except NetworkError as error:
        pytest.skip(f"this system lets an ordinary user make no network of namespaces: {error}")

    @contextlib.contextmanager
    def create(mtu):
        with Network(mtu, ordinary_user()) as network, contextlib.ExitStack() as fabrics:
            yield Cluster(network, lambda: fabrics.enter_context(new_fabric()), suites)

    return create


@pytest.fixture
def mtu():
    """Parametrise this name to change it."""
    return 9000


@pytest.fixture
def cluster(new_cluster, mtu):
    with new_cluster(mtu) as cluster:
        yield cluster


@pytest.fixture
def pair(cluster):
    return cluster.add_node(), cluster.add_node()
