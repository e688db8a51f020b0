"""spead2, which moves the data of radio telescopes as raw frames. On mlx5 it uses a multi-packet receive queue."""

import pytest
from ai import checked_bytes


@pytest.mark.parametrize("nic", ["generic", "mlx5"])
def test_spead2_moves_heaps(hosts, packages, jobs, nic):
    hosts.nic, hosts.link = nic, "ethernet"
    python = packages.pip("spead2", "spead2==4.5.1", "numpy==2.4.6") / "bin/python"
    checked = checked_bytes(hosts.start(python, jobs / "spead2_job.py", hosts=2, client="spead2"))
    assert checked == {1: 500 << 18}
    hosts.assert_carried(request_bytes=checked[1])
