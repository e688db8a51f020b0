"""What a process on a simulated host is told about its host, its interfaces and the other hosts."""

import errno
import socket
import subprocess
import uuid

import pytest

IDS = ["/proc/sys/kernel/random/boot_id", "/etc/machine-id"]


@pytest.mark.parametrize("number", [0, 10, 253])
def test_every_way_to_ask_for_the_name(anyverbs, number):
    script = """
        import ctypes, os, socket
        libc, out = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.__getitem__("__gethostname_chk")(out, 64, 64)
        result = [socket.gethostname(), socket.getfqdn(), os.uname().nodename, out.value.decode()]
        result += [open(path).read().removesuffix("\\n") for path in ("/etc/hostname", "/proc/sys/kernel/hostname")]
        assert libc.gethostname(out, 5) == -1
    """
    assert anyverbs.python(script, "--host", str(number)) == [f"host{number}"] * 6


def test_ids_belong_to_a_host_of_a_fabric(anyverbs):
    def ids(*options):
        return anyverbs.output("run", *options, "sh", "-c", f"cat {' '.join(IDS)}; hostid").split()

    boot, machine, host_id = first = ids("--host", "1")
    assert str(uuid.UUID(boot)) == boot
    assert uuid.UUID(machine).hex == machine
    assert host_id == "647f0200"
    assert ids("--host", "host1", "--nic", "mlx5") == first
    assert len({*first, *ids("--host", "2"), *ids("--host", "1", "--fabric", "other")[:2]}) == 8


def test_the_machine_keeps_its_own_identity(anyverbs):
    command = ["sh", "-c", f"uname -n; cat {IDS[0]}; ls /sys/class/net"]
    assert anyverbs.output("run", *command).split() == subprocess.check_output(command, text=True).split()
    assert anyverbs.python("import socket; result = socket.if_nameindex()") == [*map(list, socket.if_nameindex())]


def test_names_resolve(anyverbs):
    script = """
        from socket import *
        result = [
            getaddrinfo("HOST12", 80, type=SOCK_STREAM, flags=AI_CANONNAME | AI_ADDRCONFIG)[0][3:],
            getaddrinfo("host0", 80, AF_INET6, flags=AI_V4MAPPED)[0][4][0],
            gethostbyname_ex("host253"),
            gethostbyaddr("127.100.1.4"),
            getnameinfo(("127.100.0.3", 7), NI_NAMEREQD | NI_NUMERICSERV),
            getnameinfo(("127.100.0.3", 7), NI_NUMERICHOST | NI_NUMERICSERV),
            gethostbyname("3"),
        ]
    """
    assert anyverbs.python(script, "--host", "0") == [
        ["host12", ["127.100.0.13", 80]],
        "::ffff:127.100.0.1",
        ["host253", [], ["127.100.0.254"]],
        ["host3", [], ["127.100.1.4"]],
        ["host2", "7"],
        ["127.100.0.3", "7"],
        "0.0.0.3",
    ]


def test_the_older_resolver_functions(anyverbs):
    script = """
        import ctypes, socket
        libc, address = ctypes.CDLL(None), socket.inet_aton("127.100.0.6")
        result = []
        for name, *arguments in [
            ["gethostbyname", b"host5"], ["gethostbyname2", b"host5", 2], ["gethostbyaddr", address, 4, 2]
        ]:
            function = libc[name]
            function.restype = ctypes.POINTER(ctypes.c_char_p)
            result.append(function(*arguments)[0].decode())
        assert not libc.gethostbyname2(b"host5", socket.AF_INET6)
    """
    assert anyverbs.python(script, "--host", "0") == ["host5"] * 3


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], ["ib0"]),
        (["--nic", "mlx5,efa,generic"], ["ib0", "eth1", "ib2"]),
        (["--nic", "mlx5,mlx5", "--link", "roce"], ["eth0", "eth1"]),
    ],
)
def test_each_device_has_an_interface(anyverbs, options, names):
    script = """
        import ctypes, fcntl, socket, struct
        class Entry(ctypes.Structure): pass
        Entry._fields_ = [("next", ctypes.POINTER(Entry)), ("name", ctypes.c_char_p), ("flags", ctypes.c_uint),
                          ("address", ctypes.c_void_p), ("mask", ctypes.c_void_p)]
        def ipv4(pointer):
            return socket.inet_ntoa(ctypes.string_at(pointer + 4, 4))
        libc, head, result = ctypes.CDLL(None), ctypes.POINTER(Entry)(), []
        assert libc.getifaddrs(ctypes.byref(head)) == 0
        at = head
        while at:
            entry, at = at[0], at[0].next
            if ctypes.c_short.from_address(entry.address).value == socket.AF_INET:
                result.append([entry.name.decode(), ipv4(entry.address), ipv4(entry.mask), bool(entry.flags & 8)])
        libc.freeifaddrs(head)

        SIOCGIFCONF, SIOCGIFADDR = 0x8912, 0x8915
        any_socket, room = socket.socket(), ctypes.create_string_buffer(400)
        listed = fcntl.ioctl(any_socket, SIOCGIFCONF, struct.pack("iP", 400, ctypes.addressof(room)))
        assert struct.unpack("iP", listed)[0] == 40 * len(result)
        for (index, name), found in zip(socket.if_nameindex(), result, strict=True):
            assert socket.if_indextoname(index) == name == found[0] and socket.if_nametoindex(name) == index
            answer = fcntl.ioctl(any_socket, SIOCGIFADDR, struct.pack("40s", name.encode()))
            assert socket.inet_ntoa(answer[20:24]) == found[1]
    """
    expected = [[name, f"127.100.{rail}.4", "255.255.255.0", False] for rail, name in enumerate(names)]
    assert anyverbs.python(script, "--host", "3", *options) == [["lo", "127.0.0.1", "255.0.0.0", True], *expected]


def test_the_interfaces_of_the_machine_are_hidden(anyverbs):
    script = """
        import fcntl, socket, struct
        result = []
        for call in (
            lambda: fcntl.ioctl(socket.socket(), 0x8913, struct.pack("40s", b"eth0")),
            lambda: socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0"),
            lambda: socket.if_indextoname(2),
        ):
            try:
                call()
            except OSError as error:
                result.append(error.errno)
    """
    assert anyverbs.python(script, "--host", "0") == [errno.ENODEV, errno.ENODEV, errno.ENXIO]


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize(
    ("peer", "bound", "source"),
    [
        ("127.100.0.1", None, "127.100.0.5"),
        ("127.100.1.1", None, "127.100.1.5"),
        ("127.100.2.1", None, "127.100.0.5"),
        ("127.100.0.1", "127.0.0.9", "127.0.0.9"),
        ("127.0.0.1", None, "127.0.0.1"),
    ],
)
def test_a_connection_comes_from_the_hosts_address(anyverbs, kind, peer, bound, source):
    script = """
        import socket
        kind, peer, bound = given
        server, client = socket.socket(type=kind), socket.socket(type=kind)
        server.bind((peer, 0))
        if kind == socket.SOCK_STREAM:
            server.listen()
        if bound:
            client.bind((bound, 0))
        client.connect(server.getsockname())
        client.send(b"x")
        result = (server.accept() if kind == socket.SOCK_STREAM else server.recvfrom(1))[1][0]
    """
    assert anyverbs.python(script, "--host", "4", "--nic", "mlx5,mlx5", given=[kind, peer, bound]) == source
