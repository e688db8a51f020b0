"""PyTorch's RPC, from conda-forge's build for CPUs, over TensorPipe's ibv transport."""

import pytest
from ai import checked_bytes


@pytest.mark.heavy
@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_torch_rpc_passes_tensors_each_way(hosts, packages, jobs, port, link):
    python = packages.conda("pytorch", "pytorch=2.13.0=cpu_generic_py312*", "numpy=2.5") / "bin/python"
    hosts.link = link
    checked = checked_bytes(hosts.start(python, jobs / "torch_rpc_job.py", port, hosts=2, client="torch"))
    assert checked[0] == checked[1] > 0
    hosts.assert_carried(request_bytes=sum(checked.values()))
