"""NIXL, from its PyPI wheel, over the UCX that the wheel contains."""

import pytest
from ai import checked_bytes


@pytest.mark.parametrize(
    ("nic", "link"), [("mlx5", "infiniband"), ("mlx5,mlx5", "ethernet"), ("generic", "infiniband"), ("efa", None)]
)
def test_nixl_writes_reads_and_notifies(hosts, packages, jobs, nic, link):
    python = packages.pip("nixl", "nixl-cu12==1.5.2", "numpy==2.4.6") / "bin/python"
    hosts.nic, hosts.link = nic, link
    if "mlx5" in nic:
        hosts.environment["UCX_IB_MLX5_DEVX"] = "y"
    checked = checked_bytes(hosts.start(python, jobs / "nixl_job.py", hosts=2, client="nixl"))
    assert checked[0] == checked[1] > 0
    hosts.assert_carried(request_bytes=sum(checked.values()), raw_requests=int("mlx5" in nic))
