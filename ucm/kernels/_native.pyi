import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]: ...
def move(
    planes: NDArray[np.int64],
    blocks: int,
    block_rows: int,
    runs: NDArray[np.int64],
    buffer: NDArray[np.uint8],
    to_cache: bool,
    instruction_set: str,
    threads: int,
) -> None: ...
