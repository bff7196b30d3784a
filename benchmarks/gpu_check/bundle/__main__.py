"""Shrinks a folder of packages in place: python -m benchmarks.gpu_check.bundle FOLDER"""

import shutil
import sys
from pathlib import Path

from benchmarks.gpu_check.bundle.pruning import prune

# The bundle keeps these two of vLLM's libraries. Each pattern matches the kernels to remove.
LIBRARIES = {
    "vllm/_C_stable_libtorch.abi3.so": (
        rb"6Marlin|machete|fp32_router_gemm|inkling2|minimax_m3_fused|hy_v4_ihc|muse_spark_fused"
    ),
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": rb"FlashAttnFwdSm90\w*half_t",
}
UNUSED = [
    *("bin", "vllm/vllm-rs", "vllm/third_party/deep_gemm", "*.dist-info/RECORD"),
    *(f"vllm/**/*.{suffix}" for suffix in ("so", "h", "hpp", "cuh", "inl", "js", "css")),
    *("matplotlib/tests", "mpl_toolkits/*/tests", "matplotlib/mpl-data/sample_data"),
    *("fontTools/**/*.so", "fontTools/**/*.c"),  # Each of these also exists in pure Python.
]


def shrink(folder: Path) -> None:
    """Delete the unused files in a folder of packages, and prune the libraries that stay."""
    kept = {folder / name: prune((folder / name).read_bytes(), k) for name, k in LIBRARIES.items()}
    for path in [path for pattern in UNUSED for path in folder.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for path, library in kept.items():
        path.write_bytes(library)


if __name__ == "__main__":
    shrink(Path(sys.argv[1]))
