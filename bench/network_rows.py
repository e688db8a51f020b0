"""The RoCEv2 link beside TCP on the same path."""

from bench.instruments import Instruments
from bench.rows import FEW_ROUNDS, GB_PER_S, MIB, NS, Baseline, Row, Target, at_least, at_most
from bench.wire import Wire

_PINGS = 50_000


def _bandwidth_row(name: str, path: str, wire: Wire, target: Target | None) -> Row:
    return Row(
        f"network-{name}",
        f"`ib_write_bw`, 1 MiB, {path}",
        GB_PER_S,
        lambda: wire.write_bandwidth(MIB),
        Baseline("iperf3 `-C reno`", wire.tcp_bandwidth),
        target,
        rounds=FEW_ROUNDS,
    )


def _latency_row(wire: Wire, target: Target | None) -> Row:
    return Row(
        f"network-latency-{wire.mtu}",
        f"`ib_send_lat`, 8 B, over veth with MTU {wire.mtu}",
        NS,
        lambda: wire.send_latency(8, _PINGS),
        Baseline("libfabric `tcp`", lambda: wire.libfabric_latency(8, _PINGS)),
        target,
        is_two_core=True,
    )


def network_rows(use: Instruments) -> list[Row]:
    like_tcp = at_least(0.8)
    return [
        _bandwidth_row("bandwidth-9000", "over veth with MTU 9000", Wire(use, 9000), at_least(1.2)),
        _bandwidth_row("bandwidth-1500", "over veth with MTU 1500", Wire(use, 1500), None),
        _bandwidth_row("loss-of-bursts", "losing 1% of bursts", Wire(use, 9000, loss_percent=1), like_tcp),
        _bandwidth_row(
            "loss-of-packets", "losing 1% of packets", Wire(use, 9000, loss_percent=1, has_bursts=False), like_tcp
        ),
        _bandwidth_row("far", "with a round trip of 20 ms", Wire(use, 9000, round_trip_ms=20), like_tcp),
        _latency_row(Wire(use, 9000), at_most(1)),
        _latency_row(Wire(use, 1500), None),
    ]
