"""The fixtures `anyverbs_fabric`, `anyverbs_fault` and `anyverbs_cluster`. pytest finds them by itself."""

import contextlib
import errno
import gc
import os
import secrets
from collections.abc import Callable, Iterator

import pytest

import anyverbs
from anyverbs import Backend
from anyverbs._cluster import Cluster, ClusterFault

_FABRIC_USERS = (
    anyverbs.Connection,
    anyverbs.Listener,
    anyverbs.cm.Id,
    anyverbs.QueuePair,
    anyverbs.Endpoint,
    anyverbs.SharedReceiveQueue,
    anyverbs.triggered.Stream,
    anyverbs.triggered.List,
    anyverbs.triggered.QueuePair,
)


def _new_fabric() -> str:
    return f"pytest-{os.getpid()}-{secrets.token_hex(4)}"


def _close_all(kinds: tuple[type[anyverbs.Owner], ...]) -> None:
    for owner in [found for found in gc.get_objects() if issubclass(type(found), kinds)]:
        with contextlib.suppress(TypeError):  # Its constructor failed.
            if isinstance(owner, anyverbs.Connection) and not owner.closed:
                owner.disconnect()  # To close it would linger.
            owner.close()


def _join(fabric: str, *, close_leftovers: bool) -> None:
    try:
        anyverbs.join_fabric(fabric)
    except anyverbs.Error as error:
        if error.errno != errno.EBUSY:
            raise
        gc.collect()
        if close_leftovers:
            _close_all(_FABRIC_USERS)
        anyverbs.join_fabric(fabric)


@pytest.fixture
def anyverbs_fabric() -> Iterator[str]:
    """Puts the test, and the processes that it starts, on the software NIC and on a fabric that nothing else shares.

    It gives the fabric's name. Afterwards it closes the queue pairs, ids and connections that the test left open.
    """
    name = _new_fabric()
    former_fabric, former_backend = os.environ.get("ANYVERBS_FABRIC") or "default", anyverbs.backend()
    backend = Backend.SOFTWARE if former_backend is Backend.HARDWARE else former_backend
    anyverbs.use(backend)
    _join(name, close_leftovers=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYVERBS_FABRIC", name)
        patch.setenv("ANYVERBS_BACKEND", backend.value)
        yield name
    if former_backend is Backend.HARDWARE:
        _close_all((anyverbs.Owner,))
    _join(former_fabric, close_leftovers=True)
    anyverbs.use(former_backend)


_FAULTS = pytest.StashKey[list[anyverbs.Fault]]()


@pytest.fixture
def anyverbs_fault(anyverbs_fabric: str, request: pytest.FixtureRequest) -> Iterator[Callable[[str], anyverbs.Fault]]:
    """Gives a function that sets a fault rule for this process, until the test ends or the rule is lifted.

    A rule that never fired fails the test, since the test has then not tried what it meant to.
    """
    faults: list[anyverbs.Fault] = request.node.stash.setdefault(_FAULTS, [])

    def add(rule: str) -> anyverbs.Fault:
        faults.append(anyverbs.Fault(rule))
        return faults[-1]

    yield add
    for fault in faults:
        fault.lift()


_CLUSTERS = pytest.StashKey[list[Cluster]]()


@pytest.fixture
def anyverbs_cluster(request: pytest.FixtureRequest) -> Iterator[Callable[..., Cluster]]:
    """Gives a function that starts so many simulated hosts, on a fabric that nothing else shares.

    Its keywords are options of `anyverbs run`, such as nic="mlx5,mlx5" or check=True. The test's end kills all that the
    cluster has started, and a rule of the cluster that never fired fails the test.
    """
    clusters: list[Cluster] = request.node.stash.setdefault(_CLUSTERS, [])

    def start(hosts: int, **options: str | int | bool) -> Cluster:
        words = [f"--{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in options.items()]
        clusters.append(Cluster(_new_fabric(), hosts, words))
        return clusters[-1]

    with contextlib.ExitStack() as closing:
        yield start
        for cluster in clusters:
            closing.callback(cluster.close)


@pytest.hookimpl(trylast=True)  # type: ignore[misc, unused-ignore]
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after the test, and only if that has neither failed nor been skipped."""
    faults: list[anyverbs.Fault | ClusterFault] = [*item.stash.get(_FAULTS, [])]
    faults += [fault for cluster in item.stash.get(_CLUSTERS, []) for fault in cluster.faults]
    if unfired := [fault.rule for fault in faults if not fault.fired]:
        pytest.fail(f"fault rules that never fired: {unfired}", pytrace=False)
