"""Operators spelt out for the compiler, where its own code for them is a large share of a small update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

_THIN_PRODUCT = 8192

# The rational approximation of tanh that Eigen and XLA use for float32, as polynomials in x².
_TANH_SATURATES = 7.90531110763549805
_TANH_ABOVE = (
    *(-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08),
    *(1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03),
)
_TANH_BELOW = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03)


def tanh(x: Tensor) -> Any:
    """Within a few units of the last place of `torch.tanh`, at a fraction of its cost."""
    if x.dtype != torch.float32 or not x.is_cpu:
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
    """A matrix product so thin that calling BLAS would cost more than the arithmetic."""
    if left.dtype != torch.float32 or not left.is_cpu or left.numel() * right.shape[1] > _THIN_PRODUCT:
        return NotImplemented
    return _stored((left.unsqueeze(-1) * right).sum(1))


def _affine(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _product(left, right)
    return product if product is NotImplemented else product + bias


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
