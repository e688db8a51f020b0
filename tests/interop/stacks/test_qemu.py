"""QEMU's live migration of a running guest from one simulated host to another."""

import array
import contextlib
import json
import platform
import socket
import subprocess

import pytest

MIB = 1 << 20
# The layout of jobs/qemu_guest.c.
MEMORY_BYTES = 64 * MIB
ROUNDS_ADDRESS = 8 * MIB
COLD_ADDRESS = 16 * MIB
COLD_BYTES = 32 * MIB


@pytest.fixture(scope="session")
def guest(packages, jobs, stage):
    if platform.machine() != "x86_64":
        pytest.skip("the guest is compiled for x86")
    packages.debian("qemu-system-x86")
    kernel = stage / "qemu_guest"
    bare = ["-m32", "-ffreestanding", "-nostdlib", "-static", "-fno-pie", "-Wl,-Ttext-segment=0x100000"]
    subprocess.run(["gcc", "-O1", "-Wall", *bare, "-o", kernel, jobs / "qemu_guest.c"], check=True)
    return kernel


class Machine:
    """A QEMU process, and the connection to its monitor."""

    def __init__(self, hosts, host, guest, *options):
        self.dump = hosts.folder / f"memory{host}"
        monitor = hosts.folder / f"monitor{host}"
        hardware = ["-accel", "tcg", "-m", f"{MEMORY_BYTES}B", "-nodefaults", "-display", "none", "-kernel", guest]
        control = ["-qmp", f"unix:{monitor},server=on,wait=off"]
        self.program = hosts.start("qemu-system-x86_64", *hardware, *control, *options, host=host)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            self.program.wait_until(lambda: connection.connect_ex(str(monitor)) == 0, "open its monitor")
            self.monitor = connection.makefile("rw")
        self.ask("qmp_capabilities")

    def close(self):
        self.monitor.close()

    def ask(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.monitor, flush=True)
        for answer in map(json.loads, self.monitor):
            assert "error" not in answer, f"{command}: {answer}"
            if "return" in answer:
                return answer["return"]
        pytest.fail(f"QEMU ended before it answered {command}")

    def memory(self, address, size):
        self.ask("pmemsave", val=address, size=size, filename=str(self.dump))
        return self.dump.read_bytes()

    def rounds(self):
        return int.from_bytes(self.memory(ROUNDS_ADDRESS, 4), "little")

    def wait_for_a_whole_round(self):
        before = self.rounds()
        self.program.wait_until(lambda: self.rounds() >= before + 2, "run its guest")

    def wait_for_migration(self):
        def has_ended():
            return self.ask("query-migrate").get("status") in ("completed", "failed")

        self.program.wait_until(has_ended, "end the migration")
        assert self.ask("query-migrate")["status"] == "completed"

    def quit(self):
        self.ask("quit")
        self.program.finish()


@pytest.mark.parametrize(("link", "pin_all"), [("infiniband", False), ("ethernet", True)])
def test_a_running_guest_migrates(hosts, guest, port, link, pin_all):
    hosts.link = link
    with (
        contextlib.closing(Machine(hosts, 0, guest)) as source,
        contextlib.closing(Machine(hosts, 1, guest, "-S", "-incoming", "defer")) as target,
    ):
        source.wait_for_a_whole_round()
        for machine in (source, target):
            machine.ask("migrate-set-capabilities", capabilities=[{"capability": "rdma-pin-all", "state": pin_all}])
        target.ask("migrate-incoming", uri=f"rdma:host1:{port}")
        source.ask("migrate", uri=f"rdma:host1:{port}")
        source.wait_for_migration()
        target.wait_for_migration()

        arrived = target.memory(0, MEMORY_BYTES)
        is_same = arrived == source.memory(0, MEMORY_BYTES)  # Named, so that pytest does not print 64 MiB.
        assert is_same
        pattern = array.array("I", (index * 2654435761 & 0xFFFFFFFF for index in range(COLD_BYTES // 4)))
        has_pattern = arrived[COLD_ADDRESS : COLD_ADDRESS + COLD_BYTES] == pattern.tobytes()
        assert has_pattern
        source.quit()
        target.ask("cont")
        target.wait_for_a_whole_round()
        target.quit()
    hosts.assert_carried(request_bytes=COLD_BYTES)
