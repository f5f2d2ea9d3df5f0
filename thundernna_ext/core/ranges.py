"""Validates the values of the inputs and the budgets against the bounds and the dtype."""

import math

import torch
from torch import Tensor

from .codec import LEVEL_TOLERANCE, InputCodec

_BOUNDS_REMEDY = (
    "if they are already normalized pass mean, std and normalized=True; "
    "otherwise pass their bounds, or clamp them"
)


def validate_ranges(codec: InputCodec, images: Tensor, min_eps: float, max_eps: float) -> None:
    """`min_eps` is the smallest positive budget."""
    options, (low, high) = codec.options, codec.bounds
    is_uniform = isinstance(low, float)
    if not is_uniform:
        per_feature_width = (high - low) / (1 if codec.scale is None else codec.scale)
        low, high = low.min().item(), high.max().item()
    width = high - low if is_uniform else per_feature_width.max().item()
    if codec.threat_model.is_elementwise and max_eps > width:
        raise ValueError(
            f"eps={max_eps:g} exceeds the whole range {low:g}..{high:g}. It has the units of "
            f"bounds: did you mean {max_eps:g}/255?"
        )
    if not images.numel():
        return
    minima, maxima = _find_extremes(images, options.normalized)
    if not all(map(math.isfinite, minima + maxima)):
        index = int((~images.flatten(1).isfinite().all(1)).nonzero()[0])
        raise ValueError(f"Sample {index} holds NaN or inf: repair it or leave it out")
    if codec.is_uint8:
        spacing, minima, maxima = (1 - LEVEL_TOLERANCE) / 255, [minima[0] / 255], [maxima[0] / 255]
    else:
        spacing = _compute_spacing(images.dtype, max(-min(minima), max(maxima)))
    if options.normalized:
        spacing *= max(options.std)
        mean, std = (v * (len(minima) // len(v)) for v in (options.mean, options.std))
        minima, maxima = (
            [v * s + m for v, s, m in zip(extremes, std, mean, strict=True)]
            for extremes in (minima, maxima)
        )
    if codec.scale is not None:
        min_eps *= codec.scale.max().item()
    # Resizing and normalizing leave values a rounding error outside the bounds.
    tolerance = 0 if codec.is_uint8 else min(min_eps, max(2 * spacing, 1e-6 * max(maxima)))
    remedy = "check mean and std" if options.normalized else _BOUNDS_REMEDY
    if min(minima) < low - tolerance or max(maxima) > high + tolerance:
        raise ValueError(
            f"The pixels range from {min(minima):.7g} to {max(maxima):.7g}, outside the bounds "
            f"{low:g}..{high:g}: {remedy}"
        )
    if not is_uniform:
        _validate_features(codec, images, tolerance, remedy)
    if min_eps < spacing and not codec.threat_model.is_discrete:
        conversion = {torch.uint8: ".float() / 255", torch.float32: ".double()"}
        raise ValueError(
            f"eps={min_eps:g} is under the spacing of {images.dtype} pixels (one level is "
            f"{spacing:.3g}): raise it, or pass images{conversion.get(images.dtype, '.float()')}"
        )


def _validate_features(codec: InputCodec, images: Tensor, tolerance: float, remedy: str) -> None:
    extremes = torch.stack([images.amin(0), images.amax(0)]).to(codec.device, torch.float64)
    if codec.options.normalized:
        extremes = extremes * codec.std + codec.mean  # type: ignore[operator]
    extremes = extremes / 255 if codec.is_uint8 else extremes
    low, high = (bound.expand(codec.sample_shape) for bound in codec.bounds)
    is_outside = (extremes[0] < low - tolerance) | (extremes[1] > high + tolerance)
    if is_outside.any():
        index = tuple(is_outside.nonzero()[0].tolist())
        raise ValueError(
            f"Feature {list(index)} ranges from {extremes[0][index]:.7g} to "
            f"{extremes[1][index]:.7g}, outside its bounds {low[index]:g}..{high[index]:g}: "
            f"{remedy}"
        )


def _find_extremes(images: Tensor, per_channel: bool) -> tuple[list[float], list[float]]:
    if per_channel:
        dims = [0, *range(2, images.dim())]
        return images.amin(dims).tolist(), images.amax(dims).tolist()
    # aminmax reads the images once, but copies them unless they are contiguous.
    extremes = images.aminmax() if images.is_contiguous() else (images.amin(), images.amax())
    return [extremes[0].item()], [extremes[1].item()]


def _compute_spacing(dtype: torch.dtype, magnitude: float) -> float:
    """The gap between neighboring values just under `magnitude`."""
    exponent = math.frexp(math.nextafter(magnitude, 0))[1]
    return math.ldexp(torch.finfo(dtype).eps, exponent - 1) if magnitude else 0.0
