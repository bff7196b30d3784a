"""Follows a page of the manual as its reader would, and compares the output with the page's.

A few things differ from a reader's terminal, so that the run is quick and harms nothing:

- A tiny model with the same tokenizer takes the place of the manual's.
- The folders in `SYSTEM_FOLDERS` are within the test's own, and the engine has a free port.
- `ucm` commands reach only the store that the pages have started.
- `pip install` is left to test_packaging.py.
"""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import chdir
from functools import partial
from itertools import count, product

from tests.engine import fork_server
from tests.engine.preloaded import PreloadedEngine
from tests.manual import pages
from tests.waiting import until
from ucm import cli
from ucm.bench.engine import ONE_CORE
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.private_store import await_exit, find_store, store_of

MANUALS_URL = "http://localhost:8000"
SYSTEM_FOLDERS = ["/run/ucm", "/etc/ucm", "/mnt/nvme"]
# A server's pool is too large for a test, and so its size is taken as MiB.
POOL_SIZE = re.compile(r"^(ucm (?:serve|resize) .*--cpu-size \d+)GiB", re.DOTALL)
# Without --store, these commands would work on every store of this user's.
STORE_COMMAND = re.compile(
    r"\bucm (status|pause|resume|resize|ls|verify|clear|export|import)\b(?!.*--disk-path)"
)
# These only look, and what they show may come a moment after a reply. So they are tried again.
LOOKS = ("ucm status", "ucm ls", "tail ")
# These import vLLM, which a process of the fork server's has already done.
IMPORTS_VLLM = ("ucm doctor", "python job.py")
SECONDS = 300


class Reader:
    """A terminal in `folder`, with the engine and the shared stores that it has started."""

    def __init__(self, folder, model):
        self._folder = folder
        self._model = str(model)
        self._logs = (folder / f"{number}.log" for number in count())
        self._shared_stores = []
        self._private_store = None
        self._store_name = None
        self.engine = None
        self._environment = os.environ | {"XDG_CACHE_HOME": str(folder / "home"), "no_proxy": "*"}
        for name in ("LICENSE", "examples"):
            (folder / name).symlink_to(pages.ROOT / name)
        _write_trace(folder / "trace.jsonl")
        for name in SYSTEM_FOLDERS:
            (folder / name.lstrip("/")).mkdir(parents=True)

    def follow(self, page):
        """Run the page's blocks from top to bottom."""
        output = ""
        for block in pages.blocks(page):
            if block.comment.startswith("not run: "):
                continue
            if block.comment.startswith("file: "):
                name = block.comment.removeprefix("file: ")
                (self._folder / name).write_text(self._localised(block.text))
            elif block.language == "python":
                output = self.run(f"python -c {shlex.quote(block.text)}")
            elif block.language == "output":  # It shows the output of the block before it.
                self.compare(block, pages.Command("", block.text.splitlines()), output)
            elif block.language in ("sh", "console"):
                for command in pages.commands(block):
                    check = partial(self._run_and_compare, block, command)
                    until(check, 20 if command.text.startswith(LOOKS) else 0)

    def _run_and_compare(self, block, command):
        self.compare(block, command, self.run(command.text))
        return True

    def compare(self, block, command, output):
        lacking = lines_not_in(command.shown, output)
        assert not lacking, f"{block.page}:{block.line} shows {lacking}, but it printed:\n{output}"

    def run(self, command):
        """Run one command, which must succeed, and return its output."""
        command = self._localised(command)
        if command.startswith("pip install"):
            return ""
        if re.match(r"(\w+=\S+ )*vllm serve", command):
            return self._start_engine(command)
        if command.startswith("ucm serve"):
            return self._start_shared_store(command)
        if command.startswith(IMPORTS_VLLM):
            return self._run_forked(command)
        result = subprocess.run(
            self._in_bash(command),
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def close(self):
        self._stop_engine()
        for store in self._shared_stores:
            store.terminate()
            store.wait(SECONDS)

    def _localised(self, text):
        for name in SYSTEM_FOLDERS:
            text = text.replace(name, f"{self._folder}{name}")
        text = POOL_SIZE.sub(r"\1MiB", text)
        if self._store_name:
            text = STORE_COMMAND.sub(rf"ucm \1 --store {self._store_name}", text)
        if self.engine:
            text = text.replace("examples/ask.py", f"examples/ask.py --url {MANUALS_URL}")
            text = text.replace(MANUALS_URL, self.engine.url)
        assert MANUALS_URL not in text, "No page has started an engine yet."
        if "from vllm import" in text:
            text = text.replace(DEFAULT_MODEL, self._model)
        return text

    def _in_bash(self, command):
        python = shlex.quote(sys.executable)
        functions = f'python() {{ {python} "$@"; }}; ucm() {{ {python} -m ucm "$@"; }}'
        return ["bash", "-euo", "pipefail", "-c", f"{functions}\n{command}"]

    def _start_engine(self, command):
        """Start an engine. The one before it is stopped first, as the pages tell the reader."""
        self._stop_engine()
        before, after = command.replace("\\\n", "").split("vllm serve ")
        variables = dict(word.split("=", 1) for word in shlex.split(before))
        name, *arguments = shlex.split(after)
        arguments += ["--served-model-name", name]
        environment = self._environment | ONE_CORE | variables
        log = next(self._logs)
        with chdir(self._folder):
            self.engine = PreloadedEngine(self._model, None, log, arguments, environment)
        until(lambda: self.engine.metric("ucm_ready") == 1)
        if "UCM_SERVER" not in variables:
            self._private_store = find_store(self.engine)
            self._store_name = store_of(self.engine).name
        return log.read_text()

    def _stop_engine(self):
        if self.engine:
            self.engine.stop()
        if self._private_store:
            await_exit(self._private_store)
        self.engine = None
        self._private_store = None

    def _start_shared_store(self, command):
        words = shlex.split(command.replace("\\\n", "").removesuffix("&"))
        log = next(self._logs)
        with log.open("w") as output:
            store = subprocess.Popen(
                [sys.executable, "-m", *words], env=self._environment, stderr=output
            )
        self._shared_stores.append(store)
        self._store_name = words[words.index("--server") + 1]
        until(lambda: store.poll() is not None or "UCM serves at" in log.read_text())
        assert store.poll() is None, log.read_text()
        return log.read_text()

    def _run_forked(self, command):
        log = next(self._logs)
        environment = self._environment | {"VLLM_CPU_KVCACHE_SPACE": "1"}
        with chdir(self._folder):
            job = fork_server.start(_run_words, (shlex.split(command), log), environment)
        job.join(SECONDS)
        assert job.exitcode == 0, log.read_text()
        return log.read_text()


def _write_trace(path):
    """Write the trace that the page on sizing expects its reader to have: 20 chats of 5 turns."""
    with path.open("w") as file:
        for turn, chat in product(range(1, 6), range(20)):
            ids = [100 * chat + block for block in range(4 * turn)]
            request = {"input_length": 512 * len(ids), "output_length": 8, "hash_ids": ids}
            print(json.dumps(request), file=file)


def _run_words(words, log):
    """Does what `WORDS > LOG 2>&1` does, where the first word is `ucm` or `python`."""
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if words[0] == "ucm":
        sys.exit(cli.main(words[1:]))
    sys.argv = words[1:]
    runpy.run_path(words[1], run_name="__main__")


# These parts of a line depend on the machine, the model or the moment.
VARYING = [
    (r"^Answer:.*", "Answer:"),
    (r'"(time|request_id|engine)": ".*"', r'"\1"'),
    (r"\S*/\S+", "PATH"),
    (r"\b(private-)?[0-9a-f]{8,}\b", "SOME"),  # An id cannot be told from a large count.
    (r"\b[\d,.]*\d ?(%|[KMGT]i?B\b|B\b|m?s\b|min\b)|\b\d+\.\d+(e-\d+)?", "AMOUNT"),
    (r"\b[1-9][\d,]*\b", "SOME"),  # A count may differ, but a hit may not become a miss.
    (r"\s+", " "),
]


def lines_not_in(shown, output):
    """The `shown` lines that `output` lacks, in their order. A line of `...` stands for any."""
    printed = iter(map(_shape, output.splitlines()))
    wanted = [line for line in shown if line.strip() not in ("", "...")]
    return [line for line in wanted if not any(_shape(line) in each for each in printed)]


def _shape(line):
    for pattern, replacement in VARYING:
        line = re.sub(pattern, replacement, line)
    return line.strip()
