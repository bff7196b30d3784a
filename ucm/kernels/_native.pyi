from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# This has a table of planes, the number of their blocks, the rows in a block, and a table of runs.
NativeSlice: TypeAlias = tuple[NDArray[np.int64], int, int, NDArray[np.int64]]

def instruction_sets() -> list[str]: ...
def move(
    slice: NativeSlice,
    buffer: NDArray[np.uint8],
    to_cache: bool,
    instruction_set: str,
    threads: int,
) -> None: ...

class Job:
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...
    def seconds(self) -> float: ...

# csrc/gpu/engine.h describes this class. A pool and a stream are given by their addresses.
class TransferEngine:
    def __init__(
        self,
        driver_path: str,
        ptx: str,
        device: int,
        slot_bytes: int,
        table_bytes: int,
        piece_bytes: int,
        model_slots: int,
        load_blocks: int,
    ) -> None: ...
    def save(self, slices: list[NativeSlice], pool: int, size: int, stream: int, /) -> Job: ...
    def load(
        self, slices: list[NativeSlice], pool: int, size: int, registered: int, stream: int, /
    ) -> Job: ...
    def load_for_model(
        self, slices: list[NativeSlice], pool: int, size: int, stream: int, /
    ) -> Job: ...
    def time_link(self, pool: int, size: int, times: int, /) -> Job: ...
