"""Debian's perftest. It checks completions but not data."""

import re

import pytest

from bench.ports import LOOPBACK

VERBS = ["send", "write", "read", "atomic"]
LATENCY = [f"ib_{verb}_lat" for verb in VERBS]
BANDWIDTH = [f"ib_{verb}_bw" for verb in VERBS]
ALL_SIZES = [2**power for power in range(1, 24)]

CASES = [
    *LATENCY,
    *BANDWIDTH,
    *(f"{tool} -a" for tool in LATENCY + BANDWIDTH if "atomic" not in tool),
    *(f"{tool} {option}" for tool in BANDWIDTH for option in ("-b", "-q 8")),
    *(f"{tool} {option}" for tool in LATENCY + BANDWIDTH for option in ("-R", "-c XRC")),
    *(f"ib_{verb}_{kind} -c UC" for verb in ("send", "write") for kind in ("lat", "bw")),
    "ib_send_lat -c UD",
    "ib_send_bw -c UD",
    "ib_send_lat -c UD -R",
    "ib_send_lat -e",
    "ib_send_bw -e",
    "ib_read_lat -e",
    "ib_send_bw --use-srq",
    "ib_write_bw -l 8",
    "ib_write_bw --odp",
    "ib_atomic_bw -A CMP_AND_SWAP",
]


def perftest(fabric, port, case):
    words = case.split()
    iterations = 16 if "-a" in words else 200
    # Cycles spare the latency tools a slow clock calibration for each size.
    units = ["-C"] if words[0] in LATENCY else []
    command = [*words, *units, "-F", "-p", port, "-n", iterations]
    _, output = fabric.run_pair(command, [*command, LOOPBACK], None if "-R" in words else port)

    sizes = [int(size) for size in re.findall(r"^ (\d+) +\d+ ", output, re.MULTILINE)]
    if "-a" in words:
        assert sizes == ALL_SIZES
    else:
        assert len(sizes) == 1
    streams = 8 if "-q" in words else 2 if "-b" in words else 1
    messages = streams * iterations
    fabric.assert_carried(requests=messages * len(sizes), request_bytes=messages * sum(sizes))
    if "send" in words[0]:
        fabric.assert_carried(receives=messages * len(sizes))


@pytest.mark.parametrize("case", CASES)
def test_on_infiniband(fabric, port, case):
    perftest(fabric, port, case)


@pytest.mark.parametrize("case", [*BANDWIDTH, "ib_send_lat -c UD", "ib_write_lat -R"])
def test_on_ethernet(fabric, port, case):
    fabric.link = "ethernet"
    perftest(fabric, port, case)


@pytest.mark.parametrize(
    "case",
    [
        *(f"{tool} -c DC" for tool in LATENCY + BANDWIDTH),
        "ib_send_bw -c DC -s 8",
        "ib_write_bw -c DC -q 8",
        *BANDWIDTH,
        "ib_send_lat -c UD",
    ],
)
def test_on_mlx5(fabric, port, case):
    fabric.nic = "mlx5"
    perftest(fabric, port, case)


@pytest.mark.parametrize(
    "case",
    [*(f"ib_{verb}_{kind} -c SRD" for verb in ("send", "read") for kind in ("lat", "bw")), "ib_send_lat -c UD"],
)
def test_on_efa(fabric, port, case):
    fabric.nic = "efa"
    perftest(fabric, port, f"{case} -x 0")


MACS = ["02:61:6e:79:01:01", "02:61:6e:79:02:01"]  # Of host0 and host1.


@pytest.mark.parametrize("nic", ["generic", "mlx5"])
@pytest.mark.parametrize("tool", ["raw_ethernet_bw", "raw_ethernet_lat"])
def test_raw_ethernet(fabric, tool, nic):
    fabric.nic, fabric.link = nic, "ethernet"
    common = ["stdbuf", "-oL", tool, "-F", "-s", 64, "-n", 200]
    server = fabric.start(*common, "--server", "-B", MACS[0], "-E", MACS[1], host=0)
    server.wait_until(lambda: "#bytes" in server.output, "make its rule")
    client_output = fabric.run(*common, "--client", "-B", MACS[1], "-E", MACS[0], host=1)
    for output in (server.finish(), client_output):
        assert re.search(r"^ 64 +200 ", output, re.MULTILINE)
    fabric.assert_carried(requests=200, receives=200)
