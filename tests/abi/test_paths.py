"""The views of /sys and /dev/infiniband."""

import errno
import ipaddress
import os
import re
import stat
import subprocess

import pytest

DEVICE = "/sys/class/infiniband/any_0"
CARD = "/sys/devices/pci6179:10/6179:10:00.0/6179:11:00.0"
MIX = ["--nic", "efa,generic,mlx5,mlx5,generic,efa,efa,mlx5"]
MIX_NAMES = ["efa_0", "any_0", "mlx5_0", "mlx5_1", "any_1", "efa_1", "efa_2", "mlx5_2"]


@pytest.mark.parametrize(("options", "names"), [([], ["any_0"]), (["--nic", "mlx5"], ["mlx5_0"]), (MIX, MIX_NAMES)])
def test_each_device_is_listed(anyverbs, options, names):
    def words(command):
        return anyverbs.output("run", *options, "sh", "-c", command).split()

    nodes = [f"uverbs{i}" for i in range(len(names))]
    assert words("ls /sys/class/infiniband") == sorted(names)
    assert words("ls -a /sys/class/infiniband_verbs/") == [".", "..", "abi_version", *nodes]
    assert words("ls //dev//infiniband") == ["rdma_cm", *nodes]
    assert words("cat /sys/class/infiniband_verbs/*/ibdev") == names


@pytest.mark.parametrize("link", ["infiniband", "ethernet"])
def test_files_agree_with_the_verbs(anyverbs, link):
    options = [*MIX, "--link", link]
    script = """
        import errno
        from pathlib import Path
        def read(file):
            with file.open() as stream:
                try:
                    return stream.read().strip()
                except OSError as error:
                    return errno.errorcode[error.errno]
        result = {
            device.name: {str(f.relative_to(device)): read(f) for f in device.rglob("*") if f.is_file()}
            for device in Path("/sys/class/infiniband").iterdir()
        }
    """
    views = anyverbs.python(script, *options)
    version = anyverbs.output("--version").split()[1]
    reports = re.findall(r"^(\w+)\n((?:  .*\n)+)", anyverbs.output("devices", *options), re.MULTILINE)
    assert [name for name, _ in reports] == MIX_NAMES
    for name, report in reports:
        files = views[name]
        assert files["fw_ver"] == ("0.0.0.0" if name.startswith("efa") else version)
        assert f"GUID    {files['node_guid'].replace(':', '')}\n" in report
        assert f"{files['ports/1/link_layer']}, active, LID {int(files['ports/1/lid'], 16)}\n" in report
        gids = re.findall(r"GID (\d+) +(\S+)(.*)", report)
        slots = sum(path.startswith("ports/1/gids/") for path in files)
        assert slots == (1 if name.startswith("efa") else 8)
        for index in range(len(gids), slots):
            empty = [files[f"ports/1/{table}/{index}"] for table in ("gids", "gid_attrs/types", "gid_attrs/ndevs")]
            assert empty == [":".join(["0000"] * 8), "EINVAL", "EINVAL"]
        for index, address, kind in gids:
            assert ipaddress.ip_address(files[f"ports/1/gids/{index}"]) == ipaddress.ip_address(address)
            assert files[f"ports/1/gid_attrs/types/{index}"] == ("RoCE v2" if "v2" in kind else "IB/RoCE v1")
            assert files[f"ports/1/gid_attrs/ndevs/{index}"] == ("lo" if "Ethernet" in report else "EINVAL")


@pytest.mark.parametrize(
    ("name", "rail", "facts"),
    [
        ("mlx5_1", 3, ["0x15b3", "0x101b", "0x020700", "mlx5_core", "netdev"]),
        ("efa_1", 5, ["0x1d0f", "0xefa1", "0x020000", "efa"]),
        ("any_1", 4, ["0x6179", "0x0001", "0x020700", "anyverbs", "netdev"]),
    ],
)
def test_cards_sit_on_a_pci_bus(anyverbs, name, rail, facts):
    root, bus = f"6179:{rail + 1}0", f"6179:{rail + 1}1"
    script = f"""
        device=/sys/class/infiniband/{name}
        realpath -e $device/../.. $device/device /sys/bus/pci/devices/{bus}:00.0
        realpath -e /sys/class/pci_bus/{bus}/../../{bus}:00.0
        cat $device/../../vendor $device/device/device $device/device/class
        test -d $device/device/driver && basename $(readlink $device/device/driver)
        ! test -e $device/device/net || echo netdev
    """
    parent = f"/sys/devices/pci{root}/{root}:00.0/{bus}:00.0"
    assert anyverbs.output("run", *MIX, "sh", "-ec", script).split() == [parent] * 4 + facts


def test_everyday_tools(anyverbs, tmp_path):
    script = f"""
        set -e
        ls -laR {DEVICE}/ /dev/infiniband >/dev/null
        realpath {DEVICE} {DEVICE}/../.. {DEVICE}/device/driver
        cat {DEVICE}/device/net/*/ifindex
        cat /sys/class/infiniband/*/ports/1/state
        find {DEVICE}/ -type l
        grep -r --exclude-dir=gid_attrs LinkUp {DEVICE}/ports
        cp -r {DEVICE}/ports/1/pkeys . && cat pkeys/0 && chmod u+w pkeys
        test -c /dev/infiniband/uverbs0 -a -r /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0
        test ! -e /dev/infiniband/uverbs1 -a ! -w {DEVICE}/fw_ver
    """
    assert anyverbs.output("run", "bash", "-c", script, cwd=tmp_path).splitlines() == [
        f"{CARD}/infiniband/any_0",
        CARD,
        "/sys/bus/anyverbs/drivers/anyverbs",
        "1",
        "4: ACTIVE",
        f"{DEVICE}/device",
        f"{DEVICE}/subsystem",
        f"{DEVICE}/ports/1/phys_state:5: LinkUp",
        "0xffff",
    ]


def test_a_port_that_is_down_says_so(anyverbs):
    files = [f"/sys/class/infiniband/any_{i}/ports/1/{name}" for i in (0, 1) for name in ("state", "phys_state")]
    result = anyverbs("run", "--nic", "generic,generic", "--fault", "port-down device=any_1", "cat", *files)
    assert result.stdout.splitlines() == ["4: ACTIVE", "5: LinkUp", "1: DOWN", "2: Polling"]


def test_every_way_to_list_a_folder(anyverbs):
    script = """
        import os
        from ctypes import CDLL, CFUNCTYPE, POINTER, byref, c_int, c_long, c_void_p, create_string_buffer, string_at
        libc, folder = CDLL(None), b"/dev/infiniband"
        libc.opendir.restype = libc.readdir.restype = c_void_p
        def name(entry):
            return string_at(entry + 19).decode()

        entries = POINTER(c_void_p)()
        keep = CFUNCTYPE(c_int, c_void_p)(lambda entry: name(entry) != "..")
        backwards = CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda a, b: libc.alphasort(c_void_p(b), c_void_p(a)))
        count = libc.scandir(folder, byref(entries), keep, backwards)
        result = [[name(entry) for entry in entries[:count]], os.listdir(os.open(folder, os.O_DIRECTORY))]

        stream, room, entry = c_void_p(libc.opendir(folder)), create_string_buffer(280), c_void_p()
        read = [name(libc.readdir(stream)) for _ in range(2)]
        position = libc.telldir(stream)
        libc.rewinddir(stream)
        read.append(name(libc.readdir(stream)))
        libc.seekdir(stream, c_long(position))
        while libc.readdir_r(stream, room, byref(entry)) == 0 and entry:
            read.append(name(entry.value))
        descriptor = libc.dirfd(stream)
        result += [read, os.access("rdma_cm", os.W_OK, dir_fd=descriptor), libc.closedir(stream)]
        # The number now names a real folder.
        result.append(os.open("/", os.O_DIRECTORY) == descriptor and "usr" in os.listdir(descriptor))
    """
    nodes = ["rdma_cm", "uverbs0"]
    assert anyverbs.python(script) == [["uverbs0", "rdma_cm", "."], nodes, [".", "..", ".", *nodes], True, 0, True]


def test_every_stat_sees_a_character_device(anyverbs):
    script = """
        import ctypes, platform, struct
        libc, node, here = ctypes.CDLL(None), b"/dev/infiniband/uverbs0", -100
        abi, mode_offset = {"x86_64": (1, 24), "aarch64": (0, 16)}[platform.machine()]
        calls = {
            "stat": (node, ...), "lstat": (node, ...), "fstatat": (here, node, ..., 0),
            "__xstat": (abi, node, ...), "__lxstat": (abi, node, ...), "__fxstatat": (abi, here, node, ..., 0),
        }
        result = []
        for name, arguments in calls.items():
            for function in (libc[name], libc[name + "64"]):
                out = ctypes.create_string_buffer(256)
                function(*(out if argument is ... else argument for argument in arguments))
                result += struct.unpack_from("I", out, mode_offset)
    """
    assert [stat.S_IFMT(mode) for mode in anyverbs.python(script)] == [stat.S_IFCHR] * 12


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        (f"{DEVICE}/../..", CARD),
        ("/sys/class/infiniband", "/sys/class/infiniband"),
        ("/dev/infiniband/uverbs0", "/dev/infiniband/uverbs0"),
        ("/sys/class/infiniband/any_1", None),
        (f"{DEVICE}/device/net/lo", os.path.realpath("/sys/class/net/lo")),
        ("/sys/class/infiniband/../net", "/sys/class/net"),
        ("/dev/infiniband/../..", "/"),
        ("/usr/lib/..", "/usr"),
    ],
)
def test_every_realpath(anyverbs, path, resolved):
    script = """
        import ctypes
        libc, path, out = ctypes.CDLL(None), given.encode(), ctypes.create_string_buffer(4096)
        result = []
        for name, *rest in [
            ["realpath", out], ["realpath", None], ["__realpath_chk", out, 4096], ["canonicalize_file_name"]
        ]:
            function = libc[name]
            function.restype = ctypes.c_char_p
            answer = function(path, *rest)
            result.append(answer and answer.decode())
    """
    assert anyverbs.python(script, given=path) == [resolved] * 4


def test_errors(anyverbs):
    script = """
        import ctypes, os
        libc = ctypes.CDLL(None, use_errno=True)
        file = given.encode() + b"/fw_ver"
        result = []
        for function, *arguments in [
            (libc.open, file, os.O_WRONLY), (libc.open, file, os.O_TRUNC), (libc.fopen, file, b"r+"),
            (libc.open, b"/dev/infiniband/new", os.O_CREAT, 0o600), (libc.open, file + b"x", 0),
            (libc.open, file + b"/", 0), (libc.opendir, file), (libc.open, file + b"/." * 2040, 0),
            (libc.open, given.encode(), os.O_NOFOLLOW),
            (libc.opendir, given.encode() + b"/device/infiniband/any_0" * 40),
            (libc.readlink, file, None, 0), (libc.chdir, file), (libc.open, None, 0),
            (libc.write, os.open(file, 0), b"x", 1),
        ]:
            ctypes.set_errno(0)
            function(*arguments)
            result.append(ctypes.get_errno())
    """
    names = "EACCES EACCES EACCES ENOENT ENOENT ENOTDIR ENOTDIR ENAMETOOLONG ELOOP ELOOP EINVAL ENOTDIR EFAULT EPERM"
    expected = [getattr(errno, name) for name in names.split()]
    assert anyverbs.python(script, given=DEVICE) == expected


def test_other_paths_are_untouched(anyverbs, tmp_path):
    lookalike = tmp_path / "sys/class/infiniband"
    lookalike.mkdir(parents=True)
    (lookalike / "mine").touch()
    script = """
        ls /sys /sys/class/net /sys/class/infiniband_mad /dev/infinibandx 2>&1
        ls sys/class/infiniband "$PWD"/sys/class/*
        umask 027; echo text >made; stat -c %a made; cat made; rm made
    """
    bare = subprocess.run(
        ["sh", "-c", script], cwd=tmp_path, env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True, check=True
    )
    assert bare.stdout.endswith("640\ntext\n")
    assert anyverbs.output("run", "sh", "-c", script, cwd=tmp_path) == bare.stdout
