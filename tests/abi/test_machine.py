"""The view as part of the machine: listings of real folders, working folders, netlink, and the tools that read them."""

import errno
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

CARD = "/sys/devices/pci6179:10/6179:10:00.0/6179:11:00.0"
SECOND_DOWN = ["--nic", "mlx5,mlx5", "--fault", "port-down device=mlx5_1", "--quiet"]
ADDED = {
    "/dev": ["infiniband"],
    "/sys/class": ["infiniband", "infiniband_verbs", "pci_bus"],
    "/sys/class/pci_bus": ["6179:10", "6179:11"],
    "/sys/bus/pci/devices": ["6179:10:00.0", "6179:11:00.0"],
    "/sys/devices": ["pci6179:10"],
}


def tool(name, package):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if path is None:
        pytest.skip(f"{name} is missing: install {package}")
    return path


@pytest.mark.parametrize("folder", ADDED)
def test_real_folders_list_ours_beside_their_own(anyverbs, folder):
    script = """
        import ctypes, os
        libc, entries = ctypes.CDLL(None), ctypes.POINTER(ctypes.c_void_p)()
        count = libc.scandir(given.encode(), ctypes.byref(entries), None, None)
        scanned = [ctypes.string_at(entry + 19).decode() for entry in entries[:count]]
        scanned.remove("."), scanned.remove("..")
        descriptor = os.open(given[1:], os.O_DIRECTORY, dir_fd=os.open("/", os.O_DIRECTORY))
        os.chdir(given)
        listings = [os.listdir(given + "/"), scanned, os.listdir(descriptor), os.listdir(descriptor), os.listdir()]
        for name in scanned:
            assert os.lstat(name).st_ino == os.lstat(name, dir_fd=descriptor).st_ino
        result = [sorted(names) for names in listings]
    """
    real = [entry.name for entry in Path(folder).glob("*")]
    assert anyverbs.python(script, given=folder) == [sorted({*real, *ADDED[folder]})] * 5


def test_folders_that_the_machine_lacks_are_there(anyverbs):
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-ec", 'mount -t tmpfs none /sys; exec "$@"', "sh"]
    if subprocess.run([*hide, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    script = "ls /sys /sys/bus/pci; cd /sys/class; echo *; cat infiniband/*/device/numa_node; ls ../bus/pci/devices"
    command = [*hide, anyverbs.path, "run", "sh", "-ec", script]
    assert subprocess.check_output(command, env=anyverbs.environment, text=True, timeout=60).split() == [
        *["/sys:", "bus", "class", "devices", "module", "/sys/bus/pci:", "devices"],
        *[*ADDED["/sys/class"], "-1", *ADDED["/sys/bus/pci/devices"]],
    ]


def test_a_card_is_near_a_real_node(anyverbs):
    if not Path("/sys/devices/system/node/has_cpu").exists():
        pytest.skip("this kernel has no NUMA nodes")
    files = [f"{CARD}/{name}" for name in ("numa_node", "local_cpulist", "local_cpus")]
    node, cpus, mask = anyverbs.output("run", "cat", *files).split()
    folder = Path(f"/sys/devices/system/node/node{node}")
    assert cpus == (folder / "cpulist").read_text().strip()
    assert int(mask.replace(",", ""), 16) == int((folder / "cpumap").read_text().replace(",", ""), 16)


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_a_shell_works_inside_the_view(anyverbs, shell, tmp_path):
    (tmp_path / "real").write_text("outside\n")
    script = f"""
        cd /sys/class/infiniband; echo *
        cd any_0/ports/1; pwd; pwd -P; env -u PWD pwd
        cat state; ls pkeys; read lid <lid; echo $lid; sh -c 'cd pkeys; cat 0'; find . -name rate
        cd ..; echo */link_layer
        mkdir new 2>/dev/null || touch ../new 2>/dev/null || mkdir ../../new 2>/dev/null || echo read-only
        cd -P ../device/../../..; pwd
        cd {tmp_path}; cat real
    """
    port = f"{CARD}/infiniband/any_0/ports/1"
    assert anyverbs.output("run", tool(shell, shell), "-ec", script).splitlines() == [
        *["any_0", "/sys/class/infiniband/any_0/ports/1", port, port],
        *["4: ACTIVE", "0", "0x1", "0xffff", "./rate", "1/link_layer", "read-only", "/sys/devices", "outside"],
    ]


def test_a_program_works_inside_the_view(anyverbs):
    script = """
        import ctypes, os, subprocess
        os.chdir("/")
        result = [subprocess.check_output(["ls"], cwd="/sys/class/infiniband", text=True), os.getcwd()]
        os.fchdir(os.open("/dev/infiniband", os.O_DIRECTORY))
        result += [os.getcwd(), os.path.exists("../null"), os.path.exists("")]
        libc, found = ctypes.CDLL(None), (ctypes.c_size_t * 16)()
        assert libc.glob(b"u*", 0, None, found) == 0 == libc.getcwd(ctypes.create_string_buffer(8), 8)
        result += [found[0], ctypes.c_char_p.from_address(found[1]).value.decode()]
    """
    assert anyverbs.python(script) == ["any_0\n", "/", "/dev/infiniband", True, False, 1, "uverbs0"]


def test_an_open_file_is_read_anew_from_its_start(anyverbs):
    script = """
        import ctypes, os
        files = [os.open("/sys/class/infiniband/any_0/ports/1/state", os.O_RDONLY) for _ in range(2)]
        result = [os.read(file, 64).decode() for file in files]
        assert ctypes.CDLL(None).anyverbs_add_fault(b"port-down", ctypes.byref(ctypes.c_uint32())) == 0
        result.append(os.pread(files[0], 64, 0).decode())
        os.lseek(files[1], 0, os.SEEK_SET)
        result.append(os.read(files[1], 64).decode())
    """
    assert anyverbs.python(script, "--quiet") == ["4: ACTIVE\n"] * 2 + ["1: DOWN\n"] * 2


def test_ibstat(anyverbs):
    text = anyverbs.output("run", *SECOND_DOWN, tool("ibstat", "infiniband-diags"))
    facts = re.findall(r"^\s*(?:CA type|State|Rate|Base lid): (.*)", text, re.MULTILINE)
    assert facts == ["MT4123", "Active", "100", "1", "MT4123", "Down", "100", "2"]


def test_ibstatus(anyverbs):
    text = anyverbs.output("run", *SECOND_DOWN, tool("ibstatus", "infiniband-diags"))
    assert re.findall(r"\tstate:\s*(.*)", text) == ["4: ACTIVE", "1: DOWN"]
    assert "unknown" not in text


# With another root, hwloc opens every path relative to a descriptor.
@pytest.mark.parametrize("environment", [{}, {"HWLOC_FSROOT": "/.", "HWLOC_THISSYSTEM": "1"}])
def test_lstopo(anyverbs, environment):
    command = [tool("lstopo-no-graphics", "hwloc-nox"), "--of", "xml"]
    text = anyverbs.output("run", "--host", "0", "--nic", "mlx5,efa,generic", *command, env=environment)
    cards = {
        card.get("pci_busid"): sorted(device.get("name") for device in card.findall("object"))
        for card in ElementTree.fromstring(text).findall(".//object[@bridge_type='1-1']/object[@type='PCIDev']")
        if card.get("pci_busid").startswith("6179:")
    }
    assert cards == {"6179:11:00.0": ["ib0", "mlx5_0"], "6179:21:00.0": ["efa_0"], "6179:31:00.0": ["any_0", "ib2"]}


def test_rdma(anyverbs):
    def rows(options, words, *columns):
        listed = json.loads(anyverbs.output("run", *options, tool("rdma", "iproute2"), "-j", *words.split()))
        return [[row.get(column) for column in ("ifname", *columns)] for row in listed]

    assert rows(SECOND_DOWN, "link", "state", "lid") == [["mlx5_0", "ACTIVE", 1], ["mlx5_1", "DOWN", 2]]
    assert rows(SECOND_DOWN, "link show mlx5_1/1", "physical_state") == [["mlx5_1", "POLLING"]]
    assert rows(["--link", "roce"], "link", "netdev", "lid") == [["any_0", "lo", None]]
    assert rows(["--link", "roce", "--host", "1"], "link", "netdev") == [["any_0", "eth0"]]
    guids = anyverbs.output("run", "--nic", "efa,mlx5", "sh", "-c", "cat /sys/class/infiniband/*/node_guid").split()
    assert rows(["--nic", "efa,mlx5"], "dev", "node_guid") == [["efa_0", guids[0]], ["mlx5_0", guids[1]]]
    assert len(rows(["--nic", ",".join(["mlx5"] * 8)], "dev")) == 8


def test_ip_and_sysfs_agree_on_a_hosts_interfaces(anyverbs):
    options = ["run", "--host", "2", "--nic", "mlx5,efa" + ",generic" * 6]
    ip = [tool("ip", "iproute2"), "-j"]
    links = json.loads(anyverbs.output(*options, *ip, "address"))
    assert sorted(link["ifname"] for link in links) == anyverbs.output(*options, "ls", "/sys/class/net").split()
    assert [link["addr_info"][0]["local"] for link in links[1:]] == [f"127.100.{rail}.3" for rail in range(8)]
    for link in links[1:3]:
        facts = ["ifindex", "mtu", "address"]
        files = [f"/sys/class/net/{link['ifname']}/{name}" for name in facts]
        assert anyverbs.output(*options, "cat", *files).split() == [str(link[name]) for name in facts]
    (route,) = json.loads(anyverbs.output(*options, *ip, "route", "get", "127.100.1.9"))
    assert (route["dev"], route["prefsrc"]) == ("eth1", "127.100.1.3")


def test_netlink_refuses_bad_requests(anyverbs):
    script = """
        import os, socket, struct
        link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 20)
        def errors(command, body, length=None):
            length = 16 + len(body) if length is None else length
            link.send(struct.pack("IHHII", length, 5 << 10 | command, 1, 7, 0) + body)
            try:
                return [-struct.unpack_from("i", link.recv(4096), 16)[0]]
            except BlockingIOError:
                return []
        result = [
            errors(1, struct.pack("HHI", 8, 1, 1)), errors(1, struct.pack("HHI", 80, 1, 0)), errors(1, bytes(8)),
            errors(5, struct.pack("HHI", 8, 1, 0)), errors(2, b""), errors(1, b"", 0), errors(1, b"", 9999),
        ]
        # Its number goes to an ordinary socket.
        number = link.detach()
        near, far = socket.socketpair()
        os.dup2(near.fileno(), number)
        socket.socket(fileno=number).send(b"plain")
        assert far.recv(16) == b"plain"
    """
    assert anyverbs.python(script) == [*[[errno.EINVAL]] * 4, [errno.EOPNOTSUPP], [], []]


def test_the_end_of_a_dump_is_a_datagram_of_its_own(anyverbs):
    script = """
        import socket, struct
        link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        link.connect((0, 0))
        link.sendmsg([struct.pack("IHHII", 28, 26, 0x301, 1, 0), bytes(12)])
        result = [[struct.unpack_from("H", data, 4)[0], *sender] for data, sender in map(link.recvfrom, [4096] * 2)]
    """
    new_route, done = 24, 3
    assert anyverbs.python(script, "--host", "0") == [[new_route, 0, 0], [done, 0, 0]]


@pytest.mark.parametrize(
    ("kind", "files", "bytes_in_unit"),
    [
        ("mlx5", "counters/port_{xmit,rcv}_{data,packets}", 4),
        ("efa", "hw_counters/{tx,rx}_{bytes,pkts}", 1),
    ],
)
def test_counters_show_the_traffic_of_their_port(anyverbs, kind, files, bytes_in_unit):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    side = f"{tool('ib_send_bw', 'perftest')} -F -x 0 -p {port} -s 1024 -n 100 -c {'SRD' if kind == 'efa' else 'RC'}"
    script = f"""
        {side} >/dev/null 2>&1 &
        until {side} 127.0.0.1 >/dev/null 2>&1; do kill -0 $!; sleep 0.05; done
        wait $!
        cat /sys/class/infiniband/{kind}_{{0,1}}/ports/1/{files}
    """
    text = anyverbs.output("run", "--nic", f"{kind},{kind}", "--require-traffic", "--", "bash", "-ec", script)
    assert [*map(int, text.split())] == [100 * 1024 // bytes_in_unit, 100] * 2 + [0] * 4
