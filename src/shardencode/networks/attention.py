"""Attention with one wide head, as autoencoders have it."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SCORES_AN_IMAGE = 1 << 25  # At a time.


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is N x pixels x C, and contiguous."""
    if query.is_cuda and query.dtype == torch.float32:
        return by_products(query, key, value)
    # In half precision torch's kernel takes one pass, and stored scores would be rounded before the softmax.
    return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]


def by_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """torch's fp32 kernel takes three TF32 passes whatever the precision. A matrix product at tf32 takes one."""
    _, pixels, width = query.shape
    chunks = (query * width**-0.5).split(max(_SCORES_AN_IMAGE // pixels, 1), dim=1)
    return torch.cat([(chunk @ key.mT).softmax(-1) @ value for chunk in chunks], dim=1)
