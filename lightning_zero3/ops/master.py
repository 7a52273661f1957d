"""How a full-precision master is stored in two tensors: the weight that operators read, and the rest.

| weight | rest  | meaning                                                        |
|--------|-------|----------------------------------------------------------------|
| any    | none  | the weight is the master                                       |
| bf16   | int16 | the master's bits are `(weight << 16) + rest`, which is exact  |
| fp16   | fp32  | the rest is the master, and the weight its rounded copy        |

A bf16 weight is the nearest to its master, but an exact tie goes away from zero where torch's cast goes to even:
ties-to-even needs 65,537 different remainders.

A resident weight can be written behind our back, so any pair decodes to a master that rounds to its weight. Where the
table's meaning would not, the master is the weight: zero beside a negative remainder would be a NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

REST_DTYPE = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
_QUIET_NAN = 0x7FC00000


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a parameter of `dtype` is updated and its gradients are summed."""
    return torch.float32 if dtype in REST_DTYPE else dtype


class Master(NamedTuple):
    weight: Tensor
    rest: Tensor | None = None

    def value(self) -> Tensor:
        """Return the full-precision value. It may be `weight` itself, not a copy."""
        if self.rest is None:
            return self.weight
        if self.weight.dtype == torch.float16:
            return torch.where(self.rest.half() == self.weight, self.rest, self.weight)
        value = self.weight.view(torch.int16).int().bitwise_left_shift_(16).add_(self.rest).view(torch.float32)
        return torch.where(value.isnan(), self.weight, value)

    def assign(self, value: Tensor) -> None:
        """Store `value`, which may be on another device.

        A 16-bit value leaves the master alone wherever it equals the weight. Otherwise an edit such as `clamp_`
        after each step would erase every update that is too small for 16 bits.
        """
        if self.rest is None:
            self.weight.copy_(value)
            return
        weight, rest = encode(value.float(), self.weight.dtype)
        if value.dtype == self.weight.dtype:
            unchanged = self.weight.to(value.device).view(torch.int16) == value.view(torch.int16)
            rest = torch.where(unchanged, self.rest.to(value.device), rest)
        self.weight.copy_(weight)
        self.rest.copy_(rest)


def encode(value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Split an fp32 value into a weight of the 16-bit `dtype` and its rest."""
    if dtype == torch.float16:
        return value.half(), value
    # Rounding can carry out of a NaN's mantissa: 0x7FFFFFFF would become -0 and hide a diverged run.
    bits = value.view(torch.int32).masked_fill(value.isnan(), _QUIET_NAN)
    low = bits.to(torch.int16)
    return bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16), low


def reconcile(master: Tensor, weight: Tensor) -> Tensor:
    """Return `master` where it still rounds to the 16-bit `weight`, and the weight where that was edited since.

    A weight that torch cast from the master does not count as edited, although torch rounds ties differently.
    """
    is_unchanged = (encode(master, weight.dtype)[0] == weight) | (master.to(weight.dtype) == weight)
    return torch.where(is_unchanged, master, weight.float())
