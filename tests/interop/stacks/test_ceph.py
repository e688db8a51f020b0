"""A Ceph cluster whose every connection is async+rdma: a monitor, two OSDs and a client, each on a host of its own."""

import re
import subprocess
import uuid

import pytest
from packages import Packages

# Installing these would add users and start services, so they are only unpacked.
DAEMONS = ["ceph-base", "ceph-mon", "ceph-osd"]
LIBRARIES = ["python3-rados", "libaio1", "libfmt9", "libfuse2", "libleveldb1d", "liblz4-1", "libpmem1", "libsnappy1v5"]
OSD_HOSTS = [1, 2]
CLIENT_HOST = 3

CONFIGURATION = """
[global]
ms_type = async+rdma
# The defaults take 4 GiB in each process.
ms_async_rdma_receive_buffers = 1024
ms_async_rdma_receive_queue_len = 256
ms_async_rdma_send_buffers = 64

fsid = {fsid}
mon_host = v2:127.100.0.1:{port}
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
osd_objectstore = memstore
osd_pool_default_size = 2
osd_pool_default_min_size = 2
osd_pool_default_pg_num = 4
osd_pool_default_pg_autoscale_mode = off
mon_data_avail_crit = 0
paxos_propose_interval = 0.05

run_dir = {folder}
crash_dir = {folder}
mon_data = {folder}/$name
osd_data = {folder}/$name
admin_socket =
log_file =
mon_cluster_log_file =
plugin_dir = {libraries}/ceph
erasure_code_dir = {libraries}/ceph/erasure-code
osd_class_dir = {libraries}/rados-classes
"""


class UnpackedPackages(Packages):
    def unpack(self, name, *debian_packages):
        def install(folder):
            folder.mkdir()
            self._run("env", "--chdir", folder, "apt-get", "-qq", "download", *debian_packages)
            for archive in folder.glob("*.deb"):
                self._run("dpkg-deb", "--extract", archive, folder)
                archive.unlink()

        return self._readable(self._cached(name, debian_packages, install))


@pytest.fixture(scope="session")
def ceph(packages):
    packages.debian(*LIBRARIES)
    # The daemons work only with the very same build of the library.
    version = subprocess.check_output(["dpkg-query", "--show", "--showformat=${Version}", "librados2"], text=True)
    unpacked = UnpackedPackages(packages.outside, packages.stage)
    return unpacked.unpack("ceph", *(f"{name}={version}" for name in DAEMONS)) / "usr"


def test_replicated_objects_come_back(hosts, ceph, jobs, port):
    def client(*arguments):
        return hosts.run("/usr/bin/python3", jobs / "ceph_job.py", *arguments, host=CLIENT_HOST, client="ceph")

    def daemon(kind, name, *arguments):
        return ceph / f"bin/ceph-{kind}", "--conf", "ceph.conf", "--id", name, *arguments

    (libraries,) = ceph.glob("lib/*-linux-gnu")
    text = CONFIGURATION.format(fsid=uuid.uuid4(), port=port, folder=hosts.folder, libraries=libraries)
    (hosts.folder / "ceph.conf").write_text(text)

    hosts.run(*daemon("mon", "a", "--mkfs", "--public-addr", f"v2:127.100.0.1:{port}"), host=0)
    daemons = [hosts.start(*daemon("mon", "a", "-f"), host=0)]
    daemons[0].wait_for_tcp_listener(port)
    uuids = [uuid.uuid4() for _ in OSD_HOSTS]
    client("prepare", *uuids)
    for number, host in enumerate(OSD_HOSTS):
        hosts.run("mkdir", f"osd.{number}", host=host)
        hosts.run(*daemon("osd", number, "--mkfs", "--osd-uuid", uuids[number]), host=host)
        daemons.append(hosts.start(*daemon("osd", number, "-f", "--public-addr", f"127.100.0.{host + 1}"), host=host))

    size = int(re.search(r"wrote (\d+) bytes", client("write"))[1])
    assert f"read {size} correct bytes" in client("read")

    for program in reversed(daemons):
        program.process.terminate()
        program.finish()
    # Each byte goes to its first OSD, on to the second, and back to the client.
    hosts.assert_carried(request_bytes=3 * size)
