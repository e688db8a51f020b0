"""Runs a shell script under Debian's aarch64 kernel, in a machine that QEMU emulates. It has no network or disk."""

import shutil
import subprocess

from release import supplies

LIBRARIES = ["ld-linux-aarch64.so.1", "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
LIBRARIES += ["libgcc_s.so.1", "libstdc++.so.6", "libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200"]
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /var/tmp
mount -t proc none /proc && mount -t sysfs none /sys && mount -t devtmpfs none /dev && mount -t tmpfs none /tmp
mkdir /dev/shm && mount -t tmpfs none /dev/shm && ip link set lo up && cd /tmp
{script}
echo "the script ended with status $?"
poweroff -f
"""


def run_in_machine(root, system, script):
    """`root` becomes the machine's `/`, and gets libraries from `system`. Gives the console's output."""
    kernel = supplies.debian("kernel-aarch64", "arm64", "linux-image-cloud-arm64", "busybox-static", dependencies=True)
    for folder in ("bin", "lib"):
        (root / folder).mkdir()
    shutil.copy(kernel / "bin/busybox", root / "bin")
    for name in LIBRARIES:
        shutil.copy(next(system.glob(f"**/lib/aarch64-linux-gnu/{name}")), root / "lib")
    (root / "init").write_text(INIT.format(script=script))
    (root / "init").chmod(0o755)
    image = root.with_name("initrd")
    supplies.run("sh", "-c", 'find . | cpio --create --format=newc --owner=0:0 >"$0"', image, cwd=root)
    machine = ["qemu-system-aarch64", "-M", "virt", "-cpu", "neoverse-n1", "-smp", "2", "-m", "4G"]
    machine += ["-nic", "none", "-nographic", "-no-reboot"]
    boot = ["-kernel", next(kernel.glob("boot/vmlinuz-*")), "-initrd", image, "-append", "quiet panic=-1"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    console = subprocess.run([*machine, *boot], **pipes, text=True, timeout=900, check=True).stdout
    assert "the script ended with status 0" in console, console
    return console
