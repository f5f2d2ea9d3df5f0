"""Conversion between the caller's stored images and the float32 or float64 pixels of an attack."""

import math

import torch
from torch import Tensor

from ..core.options import AttackOptions
from .projection import compute_step
from .tensors import broadcast_rows, select_rows

_LEVEL_TOLERANCE = 1e-4


class StorageFormat:
    def __init__(self, images: Tensor, options: AttackOptions) -> None:
        self.options, self.stored_dtype = options, images.dtype
        self.dtype = torch.promote_types(images.dtype, torch.float32)
        self.is_uint8 = images.dtype == torch.uint8
        self.low, self.high = options.bounds
        if self.is_uint8:
            self.low = math.ceil(max(self.low, 0) * 255 - _LEVEL_TOLERANCE) / 255
            self.high = math.floor(min(self.high, 1) * 255 + _LEVEL_TOLERANCE) / 255

    def round_budget(self, eps: Tensor) -> Tensor:
        """Under L-infinity, uint8 pixels move by whole levels."""
        is_whole = self.is_uint8 and self.options.norm == "linf"
        return (eps * 255 + _LEVEL_TOLERANCE).floor() / 255 if is_whole else eps

    def decode(self, images: Tensor) -> Tensor:
        x = images.to(self.dtype)
        if self.options.normalized:
            return self._clamp(torch.addcmul(self._get_mean(x), x, self._get_std(x)))
        return x / 255 if self.is_uint8 else x

    def normalize(self, x: Tensor) -> Tensor:
        return x if self.options.mean is None else (x - self._get_mean(x)) / self._get_std(x)

    def to_model_input(self, images: Tensor) -> Tensor:
        return images if self.options.normalized else self.normalize(self.decode(images))

    def quantize(self, x: Tensor, images: Tensor, eps: Tensor) -> Tensor:
        return x if self.stored_dtype == self.dtype else self.decode(self.encode(x, images, eps))

    def encode(self, x: Tensor, images: Tensor, eps: Tensor) -> Tensor:
        """`x` stored like `images`, within `eps` of them."""
        if self.stored_dtype == self.dtype and not self.options.normalized:
            return x
        if self.options.norm != "linf":
            return self._encode_by_bisection(x, images, eps)
        stored = self._round_to_nearest(x, images)
        if self.is_uint8:
            return stored
        radius = broadcast_rows(eps, x)
        if self.options.normalized:
            radius = radius * (1 / self._get_std(x.double())) * (1 - 2**-22)
        point, center, radius = stored.flatten(), images.flatten(), radius.expand_as(x).flatten()
        projected = compute_step(
            point, point, center, radius, 0.0, 0.0, "linf", -math.inf, math.inf
        )
        return projected.view_as(stored)

    def _encode_by_bisection(self, x: Tensor, images: Tensor, eps: Tensor) -> Tensor:
        """The largest multiple of the perturbation that is within `eps` after rounding."""
        origin, result = self.decode(images), images
        exponent, stride = (-0.5, 0.25) if self.stored_dtype == self.dtype else (0.0, 4.0)
        exponents = x.new_full((len(x),), exponent)
        for halving in range(14):
            scaled = torch.addcmul(origin, x - origin, broadcast_rows(exponents.exp2(), x))
            stored = self._round_to_nearest(self._clamp(scaled), images)
            delta = stored.double() - images.double()
            delta = delta * self._get_std(delta) if self.options.normalized else delta
            distance = delta.flatten(1).norm(1 if self.options.norm == "l1" else 2, dim=1)
            is_inside = distance / (255 if self.is_uint8 else 1) <= eps
            result = select_rows(is_inside, stored, result)
            exponents += torch.where(is_inside, stride, -stride) / 2**halving
        return result

    def _round_to_nearest(self, x: Tensor, images: Tensor) -> Tensor:
        if self.is_uint8:
            return (x * 255).round().to(torch.uint8)
        if not self.options.normalized:
            return self._clamp(x.to(self.stored_dtype))
        gain = (1 / self._get_std(x.double())).to(self.dtype)
        stored = torch.addcmul(images, x - self.decode(images), gain).to(self.stored_dtype)
        low, high = (
            self.normalize(x.new_full((1,) * x.dim(), bound)) for bound in (self.low, self.high)
        )
        low, high = low.to(self.stored_dtype), high.to(self.stored_dtype)
        # Two values inside the bounds, so that denormalizing cannot round across them.
        low, high = low.nextafter(high).nextafter(high), high.nextafter(low).nextafter(low)
        return stored.clamp(images.minimum(low), images.maximum(high))

    def _clamp(self, x: Tensor) -> Tensor:
        return compute_step(x, x, x, 0.0, 0.0, 0.0, "linf", self.low, self.high)

    def _get_mean(self, x: Tensor) -> Tensor:
        return x.new_tensor(self.options.mean).view(-1, *[1] * (x.dim() - 2))

    def _get_std(self, x: Tensor) -> Tensor:
        return x.new_tensor(self.options.std).view(-1, *[1] * (x.dim() - 2))
