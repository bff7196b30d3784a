"""Splits 16-bit values into four *planes*, which keep the bits that compress apart from the rest.

The high byte of a bf16 value has its sign and seven bits of its exponent. `BIAS` is subtracted from
those seven bits. The top three of them are then 0 for any magnitude from 2**-23 up to 512.

- `low` has each value's low byte, which is noise.
- `middle` has the lower four of the seven bits. In bf16 KV it shrinks to about half.
- `top` has the upper three, in four bits. In bf16 KV it is nearly always zeros.
- `signs` has each value's sign, which is noise too.

So only a quarter of bf16's bytes pass through the entropy coder, which is the slow step. Any other
bytes come back unchanged too, and fp16 and fp8 also shrink.

A plane with 4 bits for each value has the first half of the values in the lower bits of its bytes,
and the second half in the upper bits. The signs are likewise cut into eighths.

The functions here are for an installation without a compiler. csrc/store/ has the fast ones.
"""

BIAS = 52

_BIASED = bytes(high & 0x80 | (high - BIAS) & 0x7F for high in range(256))
_UNBIASED = bytes(map(_BIASED.index, range(256)))
# For each plane but `low`, this has its place in the biased high byte, its mask there, and the bits
# that a value takes in the plane.
_FIELDS = ((0, 0x0F, 4), (4, 0x07, 4), (7, 0x01, 1))


def sizes_for(value_bytes: int) -> tuple[int, int, int, int]:
    """Return the bytes of each plane. `value_bytes` is a multiple of 16."""
    return value_bytes // 2, value_bytes // 4, value_bytes // 4, value_bytes // 16


def split(
    values: memoryview, low: memoryview, middle: memoryview, top: memoryview, signs: memoryview
) -> None:
    """Fill the planes from `values`."""
    data = bytes(values)
    low[:] = data[0::2]
    high = data[1::2].translate(_BIASED)
    for plane, (place, mask, width) in zip((middle, top, signs), _FIELDS, strict=True):
        size = len(plane)
        masks = _as_number(bytes([mask]) * size)
        packed = 0
        for part in range(8 // width):
            fields = _as_number(high[part * size : (part + 1) * size]) >> place & masks
            packed |= fields << part * width
        plane[:] = packed.to_bytes(size, "little")


def merge(
    values: memoryview, low: memoryview, middle: memoryview, top: memoryview, signs: memoryview
) -> None:
    """Fill `values` from the planes."""
    high = 0
    for plane, (place, mask, width) in zip((middle, top, signs), _FIELDS, strict=True):
        size = len(plane)
        masks = _as_number(bytes([mask]) * size)
        packed = _as_number(plane)
        for part in range(8 // width):
            fields = packed >> part * width & masks
            high |= fields << 8 * part * size + place
    data = bytearray(len(values))
    data[0::2] = low
    data[1::2] = high.to_bytes(len(low), "little").translate(_UNBIASED)
    values[:] = data


def _as_number(data: bytes | memoryview) -> int:
    """Read bytes as one large number, so that a shift or a mask works on all of them at once."""
    return int.from_bytes(data, "little")
