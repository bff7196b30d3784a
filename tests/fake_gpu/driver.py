"""Builds the fake driver in csrc/, and steers it."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

SOURCES = Path(__file__).with_name("csrc")
UCM_SOURCES = Path(__file__).parents[2] / "csrc"
DRIVER_SOURCES = [SOURCES / "driver.cpp", SOURCES / "memory.cpp"]
FLAGS = ["-std=c++17", "-O1", "-Wall", "-Werror", "-pthread", f"-I{UCM_SOURCES}", f"-I{SOURCES}"]
BUILDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ucm-dev/fake-gpu")
FIELDS = re.findall(r"^  long (\w+);", (SOURCES / "controls.h").read_text(), re.MULTILINE)


def build(name, arguments):
    """Compiles a shared library, unless it has been built from the same sources before."""
    inputs = [*sorted(SOURCES.iterdir()), UCM_SOURCES / "gpu/kernel.h", UCM_SOURCES / "layout.h"]
    digest = hashlib.sha256(repr(arguments).encode() + b"".join(map(Path.read_bytes, inputs)))
    library = BUILDS / digest.hexdigest()[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            partial = Path(folder, name)
            command = ["g++", *FLAGS, "-shared", "-fPIC", f"-Wl,-soname,{name}", *arguments]
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(library)
    return library


def build_driver():
    return build("libfakedriver.so", DRIVER_SOURCES)


class FakeDriver:
    """A fresh fake GPU, with the model's stream. csrc/controls.h explains the settings."""

    def __init__(self, **settings):
        self.path = str(build_driver())
        self._library = ctypes.CDLL(self.path)
        self._library.fake_new_stream.restype = ctypes.c_void_p
        self._library.fake_reset()
        self.set(**settings)
        self.model_stream = self._library.fake_new_stream()
        self.ranges = {}  # Of registered memory: the size by the address.

    @property
    def state(self):
        values = (ctypes.c_long * len(FIELDS))()
        self._library.fake_get(values)
        return SimpleNamespace(**dict(zip(FIELDS, values, strict=True)))

    def set(self, **settings):
        for name, value in settings.items():
            self._library.fake_set(ctypes.c_size_t(FIELDS.index(name)), ctypes.c_long(value))

    def queue_copy(self, target, source):
        """The model's work. Both tensors must live until it has run."""
        words = self.model_stream, target.data_ptr(), source.data_ptr(), source.nbytes
        self._library.fake_queue_copy(*map(ctypes.c_void_p, words))

    def flush(self):
        self._library.fake_flush(ctypes.c_void_p(self.model_stream))

    def capture_mode(self):
        """The calling thread's."""
        mode = ctypes.c_int()
        self._library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        self._library.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(mode.value)))
        return mode.value

    def register(self, address, size):
        self.ranges[address] = size
        self._library.fake_register(ctypes.c_void_p(address), ctypes.c_size_t(size))

    def unregister(self, address):
        del self.ranges[address]
        self._library.fake_unregister(ctypes.c_void_p(address))

    def close(self):
        self.set(holds_host_waits=0, failing_call=0)
        for address in list(self.ranges):
            self.unregister(address)
