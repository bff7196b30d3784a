"""`ucm`, on a disk that a fake makes slow while a given file exists."""

import sys
import time
from pathlib import Path

from ucm.cli import main
from ucm.store.core.disk.files import ChunkFiles

SLOW_SECONDS = 0.4  # For each read and write. That is slow, but far from a hang.


def slow_down_while(flag: Path) -> None:
    transfer = ChunkFiles._transfer

    def slowly(self: ChunkFiles, fd: int, slot: memoryview, writing: bool, offset: int = 0) -> None:
        if flag.exists():
            time.sleep(SLOW_SECONDS)
        transfer(self, fd, slot, writing, offset)

    ChunkFiles._transfer = slowly  # type: ignore[method-assign]


if __name__ == "__main__":
    slow_down_while(Path(sys.argv.pop(1)))
    sys.exit(main())
