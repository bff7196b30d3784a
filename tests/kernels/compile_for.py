"""Prints the Triton kernel's assembly for a GPU that need not be here."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from ucm.kernels.triton_move import TILE_BYTES, move

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

if __name__ == "__main__":
    for to_cache, width in ((False, 512), (True, 512), (False, TILE_BYTES), (True, TILE_BYTES)):
        constants = {"TO_CACHE": to_cache, "WORD": 16, "TILE_ROWS": TILE_BYTES // width}
        constants["TILE_WIDTH"] = width
        types = {"tables": "*i64", "start": "i32", "num_planes": "i32"}
        types |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(move, types, constants)
        assembly = triton.compile(source, target=TARGETS[sys.argv[1]]).asm
        print(assembly.get("ptx") or assembly["amdgcn"], "\f")
