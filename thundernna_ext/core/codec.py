"""Converts between the caller's stored inputs and the float32 or float64 `x` of an attack.

    stored = x * gain + offset

The gain is 255 for uint8, 1 / std for normalized inputs, and is multiplied by `eps_scale`. So in
`x` every feature has the same budget.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..ops.box import round_bounds
from ..ops.broadcast import unsqueeze_like
from ..ops.eager_step import step_eagerly
from ..ops.step import launch_step
from ..ops.validation import FLOAT_DTYPES, Amount
from .options import AttackOptions
from .state import Samples
from .threat_models.support import SupportThreatModel

LEVEL_TOLERANCE = 1e-4  # 4/255 in float32 is slightly under four levels.
_UNBOUNDED = (-math.inf, math.inf)


@lru_cache(maxsize=64)
def _get_channel_tensor(
    values: tuple, dims: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).view(-1, *[1] * (dims - 2))


@lru_cache(maxsize=8)
def _get_flat_bounds(
    bounds: tuple[float, float], size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    return tuple(bound.repeat(size).to(device) for bound in round_bounds(*bounds, dtype))


class InputCodec:
    def __init__(self, images: Tensor, options: AttackOptions, device: torch.device) -> None:
        self.options, self.device, self.sample_shape = options, device, images.shape[1:]
        # A model is tested once for each of these. Nearly every photo of a detector has a new size.
        self.shape_key = images.shape[1 : 2 if options.task == "detection" else None]
        self.stored_dtype = images.dtype
        self.dtype = torch.float64 if images.dtype == torch.float64 else torch.float32
        self.is_quantized = self.stored_dtype != self.dtype
        self.is_uint8 = images.dtype == torch.uint8
        self.bounds = self._round_to_levels(*options.bounds) if self.is_uint8 else options.bounds
        self.mean = self.std = self.scale = None
        if options.mean is not None:
            key = images.dim(), self.dtype, device
            self.mean, self.std = (
                _get_channel_tensor(v, *key) for v in (options.mean, options.std)
            )
        if options.eps_scale is not None:  # Features with a scale of 0 are masked instead.
            scale = self.align_features("eps_scale", options.eps_scale)
            self.scale = scale.where(scale > 0, 1)
        is_uniform = self.scale is None and isinstance(self.bounds[0], float)
        if not is_uniform:
            self.bounds = tuple(self.align_features("bounds", bound) for bound in self.bounds)
        self.is_identity = not (self.is_quantized or options.normalized) and self.scale is None
        self.threat_model = options.threat_model_type(
            *self._create_flat_bounds(is_uniform),
            self.bounds if is_uniform else None,
            self.sample_shape,
        )
        is_elementwise = self.threat_model.is_elementwise
        self.has_whole_levels = self.is_uint8 and is_elementwise and self.scale is None

    def align_features(self, name: str, values: Tensor | float) -> Tensor:
        """`values` in float64 on the device, with as many dimensions as one sample."""
        values, shape = torch.as_tensor(values, dtype=torch.float64), self.sample_shape
        if values.dim() == len(shape) + 1 and values.shape[0] == 1:
            values = values[0]
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.dim() > len(shape) or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}: pass one that broadcasts to one sample, "
                f"{tuple(shape)}, such as {(shape[0], *[1] * (len(shape) - 1))}"
            )
        return values.reshape((1,) * (len(shape) - values.dim()) + values.shape).to(self.device)

    def _round_to_levels(self, low: Any, high: Any) -> tuple[Any, Any]:
        if self.options.normalized:
            raise ValueError("uint8 images cannot be normalized: leave out normalized=True")
        low, high = (torch.as_tensor(bound, dtype=torch.float64) for bound in (low, high))
        if ((low.isfinite() & (low < 0)) | (high.isfinite() & (high > 1))).any():
            raise ValueError(
                f"uint8 images are read as value/255, so bounds={self.options.bounds} must lie in "
                "0..1, and eps in the same units, such as 8/255"
            )
        low = (low.clamp_min(0) * 255 - LEVEL_TOLERANCE).ceil().abs() / 255
        high = (high.clamp_max(1) * 255 + LEVEL_TOLERANCE).floor() / 255
        return (low, high) if low.dim() else (low.item(), high.item())

    def _create_flat_bounds(self, is_uniform: bool) -> tuple[Tensor, Tensor]:
        if is_uniform:
            low, high = _get_flat_bounds(
                self.bounds, self.sample_shape.numel(), self.dtype, self.device
            )
            return low, high
        scaled = [bound if self.scale is None else bound / self.scale for bound in self.bounds]
        low, high = round_bounds(scaled[0], scaled[1], self.dtype)
        low, high = (
            bound.expand(self.sample_shape).flatten() for bound in (low.minimum(high), high)
        )
        return low.contiguous(), high.contiguous()

    def round_budget(self, eps: Any) -> Any:
        """uint8 values move by whole levels, so an L-infinity budget loses its fraction of one."""
        if self.threat_model.is_discrete:
            return eps.floor() if isinstance(eps, Tensor) else eps // 1
        return (eps * 255 + LEVEL_TOLERANCE) // 1 / 255 if self.has_whole_levels else eps

    def decode(self, images: Tensor) -> Tensor:
        if self.is_identity:
            return images
        x = images / 255 if self.is_uint8 else images.to(self.dtype)
        if self.options.normalized:
            x = torch.addcmul(self.mean, x, self.std)  # type: ignore[arg-type]
        if self.scale is not None:
            x = (x / self.scale).to(self.dtype)
        is_rescaled = self.options.normalized or self.scale is not None
        return self.threat_model.clamp_(x) if is_rescaled else x

    def to_model_input(self, x: Tensor) -> Tensor:
        if self.scale is not None:
            x = x * self.scale.to(self.dtype)
        return x if self.mean is None or self.std is None else (x - self.mean) / self.std

    def stored_to_model_input(self, images: Tensor) -> Tensor:
        if self.options.normalized:
            return images
        x = images / 255 if self.is_uint8 else images.to(self.dtype)
        return x if self.mean is None or self.std is None else (x - self.mean) / self.std

    def quantize(self, x: Tensor, origin: Tensor, samples: Samples) -> Tensor:
        """The point that `x` becomes once it is stored."""
        return self.decode(self.encode(x, origin, samples)) if self.is_quantized else x

    def encode(self, x: Tensor, origin: Tensor, samples: Samples) -> Tensor:
        """`x` stored like `samples.images`, inside the bounds and `samples.eps`."""
        if self.is_identity:
            return x
        images = samples.images
        if self.threat_model.is_discrete:
            return self.round_to_stored(x, origin, images).where(x != origin, images)
        if not self.threat_model.is_elementwise:
            return self._encode_largest_feasible(x - origin, origin, samples)
        stored, gain = self.round_to_stored(x, origin, images), self._get_gain()
        if gain is None:
            return stored if self.is_uint8 else _project(stored, images, samples.eps)
        budgets = unsqueeze_like(samples.eps, x) * gain
        if self.is_uint8:
            levels = (budgets * 255 + LEVEL_TOLERANCE).floor()
            # The tolerance may admit a level whose distance exceeds the budget.
            is_outside = levels / gain / 255 > unsqueeze_like(samples.eps, x)
            levels, center = levels.float() - is_outside.float(), images.float()
            return stored.float().clamp_(center - levels, center + levels).to(torch.uint8)
        # Each run of features with one budget is projected as a sample of its own.
        last_dim = max((dim for dim, size in enumerate(budgets.shape) if size > 1), default=0)
        budgets = budgets.expand(*x.shape[: last_dim + 1], *budgets.shape[last_dim + 1 :])
        rows = (tensor.reshape(budgets.numel(), -1) for tensor in (stored, images))
        return _project(*rows, budgets.flatten() * (1 - 2**-22)).view_as(stored)  # type: ignore[call-arg]

    def round_to_stored(self, x: Tensor, origin: Tensor, images: Tensor) -> Tensor:
        """The nearest stored values inside the bounds, whatever the budget."""
        if self.is_uint8:
            return ((x if self.scale is None else x * self.scale) * 255).round_().to(torch.uint8)
        gain, (low, high) = self._get_gain(), self.bounds
        if gain is None and isinstance(low, float):
            stored = x.to(self.stored_dtype)
            return launch_step(stored, stored, stored, 0.0, 0.0, 0.0, "linf", self.bounds)
        stored = x if gain is None else torch.addcmul(images, x - origin, gain.to(self.dtype))
        if self.options.normalized:
            # Two values inside the bounds, so that denormalizing cannot round across them.
            low, high = (((v - self.mean) / self.std).to(self.stored_dtype) for v in (low, high))
            low, high = low.nextafter(high).nextafter(high), high.nextafter(low).nextafter(low)
        else:
            low, high = round_bounds(low, high, self.stored_dtype)
        return stored.to(self.stored_dtype).clamp(images.minimum(low), images.maximum(high))

    def compute_distance(self, stored: Tensor, images: Tensor) -> Tensor:
        """Each sample's distance in the units of `eps`, in float64."""
        delta, gain = stored.to(torch.float64, copy=True).sub_(images), self._get_gain()
        distance = self.threat_model.compute_distance(
            (delta if gain is None else delta / gain).flatten(1)
        )
        has_levels = self.is_uint8 and not self.threat_model.is_discrete
        return distance / 255 if has_levels else distance

    def compute_max_distance(self, images: Tensor) -> Tensor:
        """A budget that reaches every corner of the bounds. An unbounded element counts with twice
        the sample's largest magnitude, or with 1 if that is more."""
        threat_model, origin = self.threat_model, self.decode(images).flatten(1).double()
        if isinstance(threat_model, SupportThreatModel):
            return torch.full_like(origin[:, 0], threat_model.max_distance)
        reach = (threat_model.high - origin).maximum(origin - threat_model.low)
        substitute = (2 * origin.abs().amax(1, keepdim=True)).clamp_min(1)
        return threat_model.compute_distance(reach.where(reach < 1e30, substitute))

    def get_constants(self) -> list[Tensor | None]:
        """The tensors that a captured iteration reads."""
        return [self.mean, self.std, self._get_gain()]

    def _get_gain(self) -> Tensor | None:
        """The gain in float64 apart from uint8's 255, or None if it is 1."""
        if not self.options.normalized:
            return self.scale
        dims = len(self.sample_shape) + 1
        std = _get_channel_tensor(self.options.std, dims, torch.float64, self.device)
        return (1 if self.scale is None else self.scale) / std

    def _encode_largest_feasible(self, delta: Tensor, origin: Tensor, samples: Samples) -> Tensor:
        """Rounding toward the origin would lose most of an L2 or L1 attack. Round to nearest
        instead, and bisect for the largest multiple of `delta` that stays in the budget."""

        def encode_scaled(factor: Tensor) -> Tensor:
            x = self.threat_model.clamp_(
                torch.addcmul(origin, delta, unsqueeze_like(factor, delta))
            )
            return self.round_to_stored(x, origin, samples.images)

        feasible = delta.new_zeros(len(delta))
        exponent, stride = (feasible, 4.0) if self.is_quantized else (feasible - 0.5, 0.25)
        for _ in range(14):
            distance = self.compute_distance(encode_scaled(exponent.exp2()), samples.images)
            is_inside = distance <= samples.eps
            feasible = torch.where(is_inside, exponent.exp2(), feasible)
            exponent = torch.where(is_inside, exponent + stride, exponent - stride)
            stride /= 2
        has_solution = unsqueeze_like(feasible, delta) > 0
        return torch.where(has_solution, encode_scaled(feasible), samples.images)


def _project(stored: Tensor, images: Tensor, eps: Amount) -> Tensor:
    if stored.is_cuda and stored[0].numel() < 32:  # The kernel gives each row a whole block.
        return step_eagerly(stored, stored, images, eps, 0.0, 0.0, "linf")
    return launch_step(stored, stored, images, eps, 0.0, 0.0, "linf", _UNBOUNDED)


def validate_images(images: Any, options: AttackOptions) -> None:
    """Checks the type and the shape. core/ranges.py checks the values."""
    if not isinstance(images, Tensor):
        raise TypeError(f"images is a {type(images).__name__}: pass a torch.Tensor [N, ...]")
    if images.dtype not in FLOAT_DTYPES and images.dtype != torch.uint8:
        raise TypeError(f"images are {images.dtype}: pass floating-point or uint8 images")
    if images.dim() < 2:
        raise ValueError(f"images have shape {tuple(images.shape)}: pass a batch [N, ...]")
    for values in (options.mean, options.std):
        if values is not None and len(values) not in (1, images.shape[1]):
            raise ValueError(
                f"mean or std has {len(values)} values but images of shape "
                f"{tuple(images.shape)} have {images.shape[1]} channels: pass [N, C, ...]"
            )
