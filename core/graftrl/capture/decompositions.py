"""Operators spelt out for the compiler, where its own code for them is a large share of a small update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

_SMALL_PRODUCT = 8192
_CACHED_PRODUCT = 32_768
_THIN_SIDE = 4

# The rational approximation of tanh that Eigen and XLA use for float32, as polynomials in x².
_TANH_SATURATES = 7.90531110763549805
_TANH_ABOVE = (
    *(-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08),
    *(1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03),
)
_TANH_BELOW = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03)


def tanh(x: Tensor) -> Any:
    """Within a few units of the last place of `torch.tanh`, at a fraction of its cost."""
    if not _plain(x):
        return NotImplemented
    near = x.clamp(-_TANH_SATURATES, _TANH_SATURATES)
    square = near * near
    ratio = near * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return _stored(ratio.clamp(-1, 1))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _power(base: float, exponent: Tensor) -> Any:
    """An optimiser's β to the power of its step, which would otherwise be computed again for every weight."""
    if exponent.dim() or not exponent.is_floating_point():
        return NotImplemented
    # As a pair, since the compiler never stores a single number.
    return _stored(torch.full((2,), base, dtype=exponent.dtype, device=exponent.device).pow(exponent))[0]


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def _product(left: Tensor, right: Tensor) -> Any:
    """A matrix product so small or thin that BLAS would spend longer on the call and on packing than on sums.

    The thin operand is stored first, or all that leads to it would be computed again in the innermost loop.
    """
    (rows, inner), columns = left.shape, right.shape[1]
    work = rows * inner * columns
    if not _plain(left) or (work > _SMALL_PRODUCT and min(rows, inner, columns) > _THIN_SIDE):
        return NotImplemented
    if inner <= _THIN_SIDE and rows > 1:
        left, right = _stored(left.contiguous()), _stored(right.contiguous())
        return left * right if inner == 1 else _stored((left.unsqueeze(-1) * right).sum(1))
    if columns <= _THIN_SIDE < rows:
        flipped = _product(right.T, left.T)
        return flipped if flipped is NotImplemented else flipped.T.contiguous()
    if work > _CACHED_PRODUCT and right.stride(0) != 1:  # Summing down long columns would miss the cache.
        return NotImplemented
    return _stored((_stored(left.contiguous()).unsqueeze(-1) * right).sum(1))


def _affine(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    """BLAS would first copy the bias into every row. Added afterwards, it is fused with the activation."""
    if scales or not _plain(left):
        return NotImplemented
    product = _product(left, right)
    return (_stored(left @ right) if product is NotImplemented else product) + bias


def _plain(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu


def _stored(value: Tensor) -> Tensor:
    stored: Tensor = force_stride_order(value, value.stride())
    return stored


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.tanh.default: tanh,
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.addmm.default: _affine,
    torch.ops.aten.pow.Scalar: _power,
    torch.ops.aten._foreach_norm.Scalar: _norms,
}
