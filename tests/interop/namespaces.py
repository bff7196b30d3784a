"""Hosts in network namespaces of their own, joined by a switch that delays, loses and cuts off.

The switch is a thread between TAP devices, because not every kernel has netem. It needs root.
"""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

CLONE_NEWNET = 0x40000000
TUNSETIFF = 0x400454CA
TAP_WITHOUT_PREFIX = 0x1002
MTU = 9000
# UCX looks interfaces up in /sys, which shows those of the namespace in which it was mounted.
_WITH_OWN_SYS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "-"]


class Host:
    """One namespace. Its `eth0` is on the switch, and its `eth1` leads nowhere."""

    def __init__(self, number):
        self.address = f"10.77.0.{number}"
        self.other_address = f"10.78.0.{number}"
        self.mac = bytes([2, 0, 0, 0, 0, number])
        self._thread = ThreadPoolExecutor(1)  # Only this thread is in the namespace.
        self.tap, self._unplugged = self.call(self._enter)

    def call(self, function, *arguments, **options):
        """Run a function in the namespace. The processes that it starts stay there."""
        return self._thread.submit(function, *arguments, **options).result()

    def start(self, *command, **options):
        return self.call(subprocess.Popen, [*_WITH_OWN_SYS, *map(str, command)], **options)

    def output_of(self, *command):
        return self.call(subprocess.check_output, command, text=True)

    def close(self):
        self._thread.shutdown()
        os.close(self.tap)
        os.close(self._unplugged)

    def _enter(self):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        taps = []
        for name in (b"eth0", b"eth1"):
            taps.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(taps[-1], TUNSETIFF, struct.pack("16sH22x", name, TAP_WITHOUT_PREFIX))
        for line in (
            "link set lo up",
            f"link set eth0 address {self.mac.hex(':')} mtu {MTU} up",
            "link set eth1 up",
            f"address add {self.address}/24 dev eth0",
            f"address add {self.other_address}/24 dev eth1",
        ):
            subprocess.run(["ip", *line.split()], check=True)
        return taps


class Switch:
    """A context manager for so many hosts. Change its attributes at any time."""

    def __init__(self, count):
        self.hosts = [Host(number + 1) for number in range(count)]
        self.delay = 0.0  # Each frame takes this many seconds.
        self.loss = 0.0  # This share of the frames is lost.
        self.cuts = set()  # No frame passes between the two hosts of each of these frozensets.
        self.lost = 0
        self.recording = None  # If this is a list, it gets every frame.
        self._stopping = False
        self._thread = threading.Thread(target=self._forward)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()
        for host in self.hosts:
            host.close()

    def cut(self, host, *others):
        self.cuts = self.cuts | {frozenset([host, other]) for other in others}

    def mend(self):
        self.delay = self.loss = 0.0
        self.cuts = set()

    def _forward(self):
        choose = random.Random(0)
        by_tap = {host.tap: host for host in self.hosts}
        by_mac = {host.mac: [host] for host in self.hosts}
        on_the_way = deque()
        while not self._stopping:
            wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else 0.1
            for tap in select.select(list(by_tap), [], [], wait)[0]:
                frame = os.read(tap, 2 * MTU)
                source = by_tap[tap]
                if self.recording is not None:
                    self.recording.append(frame)
                for target in by_mac.get(frame[:6], self.hosts):
                    if choose.random() < self.loss:
                        self.lost += 1
                    elif target is not source and {source, target} not in self.cuts:
                        on_the_way.append((time.monotonic() + self.delay, target, frame))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                _, target, frame = on_the_way.popleft()
                with suppress(OSError):
                    os.write(target.tap, frame)
