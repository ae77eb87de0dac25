"""The nearest code to each row, as exactly as fp32 finds it, without storing a distance."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from shardencode.networks.kernels import launching

_CODES = 32  # Scored at a time.
_SHALLOWEST_PRODUCT, _DEEPEST_PRODUCT = 16, 64


def prepare(codebook: Tensor) -> tuple[Tensor, Tensor]:
    """The codes as columns, and half of each one's squared length. Both are padded with codes that never win."""
    extra = -len(codebook) % _CODES
    half_norms = F.pad(codebook.square().sum(1) / 2, (0, extra), value=float("inf"))
    return F.pad(codebook.T, (0, extra)).contiguous(), half_norms


def search(rows: Tensor, columns: Tensor, half_norms: Tensor) -> Tensor:
    (count, depth), block = rows.shape, launching.TILE // _CODES
    codes = rows.new_empty(count, dtype=torch.int64)
    slab = 1 if depth < _SHALLOWEST_PRODUCT else min(triton.next_power_of_2(depth), _DEEPEST_PRODUCT)
    constants = {"K": len(half_norms), "D": depth, "BM": block, "BK": _CODES, "BD": slab}
    launching.launch(nearest_code, triton.cdiv(count, block), rows, columns, half_norms, codes, count, **constants)
    return codes


@triton.jit
def nearest_code(
    rows: tl.tensor,
    columns: tl.tensor,
    half_norms: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """The nearest code maximises z.e - |e|^2 / 2. Each of BK lanes keeps its own best until the end."""
    m = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    row, exists = rows + m[:, None] * D, (m < count)[:, None]
    best, found = tl.full((BM, BK), -float("inf"), tl.float32), tl.zeros((BM, BK), tl.int32)
    for at in range(0, K, BK):
        k = at + tl.arange(0, BK)[None, :]
        score = tl.zeros((BM, BK), tl.float32) - tl.load(half_norms + k)
        if BD == 1:
            for d in tl.static_range(D):
                score += tl.load(row + d, exists, 0.0) * tl.load(columns + d * K + k)
        else:
            for depth in range(0, D, BD):
                slab = depth + tl.arange(0, BD)
                ours = tl.load(row + slab[None, :], exists & (slab < D)[None, :], 0.0)
                theirs = tl.load(columns + slab[:, None] * K + k, (slab < D)[:, None], 0.0)
                # Three TF32 products of the operands' high and low halves are as exact as one in fp32.
                score += tl.dot(ours, theirs, input_precision="tf32x3")
        is_better = score > best
        found, best = tl.where(is_better, k, found), tl.where(is_better, score, best)
    tl.store(out + m, tl.min(tl.where(best == tl.max(best, 1)[:, None], found, K), 1), m < count)
