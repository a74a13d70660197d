"""The types that a KV cache may have. Every back end rounds K and V to them by these rules.

- Rounding is to the nearest value, and a tie goes to the even one. A NaN stays a NaN.
- float16 saturates at its largest finite value, since an infinity in the cache would spoil every later row.
- int8 and fp8 have a float32 scale for each token and KV head, for K and for V:

      scale = max(largest magnitude in the head * (INT8_STEP or FP8_STEP), LEAST_SCALE)
      stored = round(x / scale)

  No scale is shared between tokens, so a row's result does not depend on what else a page holds. A NaN in the
  head makes its scale a NaN.
- fp8 is E4M3, with four significant bits. Its codes are kept as uint8, since not every card has the type.
"""

from enum import IntEnum

FLOAT16_MAX = 65504.0
INT8_STEP, FP8_STEP = 1 / 127, 1 / 448  # one over the largest stored value
LEAST_SCALE = 2.0**-126  # the smallest normal float32, so that a head of zeros is not divided by zero
# Adding this to a small float32 rounds it to a whole number, which is then in the low bits of the sum.
INTEGER_ROUNDER = 1.5 * 2**23


class CacheType(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    FP8 = 4

    @classmethod
    def named(cls, name: str) -> "CacheType":
        return cls[name.upper()]

    @property
    def label(self) -> str:
        """Its name in --kv-cache-dtype."""
        return self.name.lower()

    @property
    def torch_name(self) -> str:
        """Of the type of the tensors that hold it."""
        return "uint8" if self == CacheType.FP8 else self.label

    @property
    def has_scales(self) -> bool:
        return self in (CacheType.INT8, CacheType.FP8)

    @property
    def step(self) -> float:
        """A head's scale over its largest magnitude, in a type that has scales."""
        return {CacheType.INT8: INT8_STEP, CacheType.FP8: FP8_STEP}[self]

    @property
    def itemsize(self) -> int:
        return 1 if self.has_scales else 4 if self == CacheType.FLOAT32 else 2

    @property
    def scale_bytes(self) -> int:
        """For each token's K or V in one head."""
        return 4 if self.has_scales else 0

    def head_bytes(self, head_size: int) -> int:
        """Of one token's K or V in one head."""
        return head_size * self.itemsize + self.scale_bytes

    def remark(self, usual: "CacheType") -> str:
        """For the end of a back end's description, which names the type only if it is not the usual one."""
        return "" if self == usual else f", {self.label} KV cache"
