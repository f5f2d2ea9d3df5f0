"""`UniversalPerturbation`: fitted values, and what is needed to apply and store them."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ..core.codec import InputCodec, validate_images
from ..core.objectives.labels import parse_class_labels
from ..core.options import AttackOptions
from ..core.ranges import validate_ranges
from ..core.state import Samples
from ..ops.step import step
from . import files, patch
from .seeds import create_generator, draw_key
from .settings import parse_budget, parse_options

_OTHER_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


@dataclass(frozen=True, eq=False)
class UniversalPerturbation:
    """The result of `fit_universal`."""

    values: Tensor = field(repr=False)
    """In the units of `bounds`: the addend for one sample, or a patch's [C, eps, eps] pixels."""
    eps: float
    norm: str = "linf"
    target: int | None = None
    """The class that it was fitted to reach."""
    bounds: Any = (0.0, 1.0)
    normalization: tuple[Any, Any] | None = None
    """The mean and std that the images already carry, if it was fitted with `normalized=True`."""
    transform_ranges: patch.TransformRanges = field(default_factory=patch.TransformRanges)

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_budget(self.eps, self.norm))
        options = self._create_options()
        object.__setattr__(self, "bounds", options.bounds)
        if options.normalized:
            object.__setattr__(self, "normalization", (options.mean, options.std))
        values = self.values
        if getattr(values, "dtype", None) not in (torch.float32, torch.float64):
            raise TypeError(f"values must be a float32 or float64 tensor, got {values!r:.60}")
        if not values.isfinite().all():
            raise ValueError("values hold NaN or inf")
        if self.norm == "patch" and values.shape[1:] != (self.eps, self.eps):
            raise ValueError(
                f"a patch of side eps={self.eps} requires values [C, {self.eps}, {self.eps}], got "
                f"shape {tuple(values.shape)}"
            )

    def apply(
        self,
        images: Tensor,
        seed: int | None = None,
        *,
        transform: bool = False,
        indices: Any = None,
    ) -> Tensor:
        """Return perturbed copies of `images` [N, ...], with their dtype, device and layout.

        Args:
            seed: Selects a patch's position in each image. Without it, one number is drawn from
                torch's global generator. The other norms use no random numbers.
            transform: Also rotate, scale and brighten a patch, as during the fit. It may then
                cover pixels outside a square of side `eps`.
            indices: The images' indices in their data set. A placement depends only on the index
                and `seed`. Defaults to 0..N-1.
        """
        options = self._create_options()
        validate_images(images, options)
        self._validate_shape(images)
        if transform and self.norm != "patch":
            raise ValueError(f'transform=True requires norm="patch", got {self.norm!r}')
        images, codec = images.detach(), InputCodec(images, options, images.device)
        validate_ranges(codec, images, options.eps, options.eps)
        result = torch.empty_like(images)
        if not len(images):
            return result
        if self.norm != "patch":
            return result.copy_(self._add_values(images.contiguous(), codec))
        indices = torch.arange(len(images)) if indices is None else indices
        keys = parse_class_labels("indices", indices, len(images)).to(images.device)
        keys = keys + draw_key(create_generator(seed))
        return result.copy_(self._paste_values(images.contiguous(), codec, keys, transform))

    def randomize(self, seed: int | None = None) -> Self:
        """Return a random perturbation of the same size, as a baseline: a patch of uniform levels,
        random signs under L-infinity, or a Gaussian direction under L2."""
        values, generator = self.values, create_generator(seed)
        if self.norm == "patch":
            levels = torch.randint(256, values.shape, generator=generator, device="cpu")
            return replace(self, values=patch.convert_from_levels(levels, self.bounds).to(values))
        noise = torch.randn(values.shape, generator=generator, device="cpu").to(values)[None]
        mask = values != 0 if values.any() else None  # The features that the fit could move.
        settings: dict[str, Any] = {"rule": "sign", "norm": self.norm, "bounds": None, "mask": mask}
        moved = step(torch.zeros_like(noise), noise, eps=self.eps, **settings)
        return replace(self, values=moved[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it losslessly: a patch as a PNG if `path` ends in .png, else a NumPy archive."""
        path = Path(path)
        if path.suffix.lower() in _OTHER_IMAGE_SUFFIXES:
            raise ValueError(f"cannot write {path}: use .png for a patch, or .npz")
        metadata = {name: value for name, value in vars(self).items() if name != "values"}
        metadata["transform_ranges"] = asdict(self.transform_ranges)
        if path.suffix.lower() == ".png":
            content = files.encode_png(self._get_png_levels(), metadata)
        else:
            content = files.encode_archive(self.values.detach(), metadata)
        files.write_atomically(path, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, onto the CPU. Any other opaque square PNG is a patch in 0..1."""
        values, metadata = files.read_file(Path(path))
        try:
            if values.dtype == torch.uint8:
                metadata = {"norm": "patch", **metadata, "eps": values.shape[-1]}
                values = patch.convert_from_levels(values, metadata.get("bounds", (0, 1)))
            ranges = patch.TransformRanges(**metadata.pop("transform_ranges", {}))
            return cls(values, transform_ranges=ranges, **metadata)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} holds no valid universal perturbation: {error}") from None

    def _create_options(self) -> AttackOptions:
        arguments = {"bounds": self.bounds}
        if self.normalization is not None:
            mean, std = self.normalization
            arguments |= {"mean": mean, "std": std, "normalized": True}
        return parse_options(self.eps, self.norm, arguments)

    def _validate_shape(self, images: Tensor) -> None:
        expected: tuple[Any, ...] = tuple(self.values.shape)
        if self.norm == "patch":
            patch.validate_patch_fits(int(self.eps), images.shape)
            expected = (len(self.values), *images.shape[2:])
        if images.shape[1:] != expected:
            raise ValueError(
                f"images have shape {tuple(images.shape)} and values {tuple(self.values.shape)}: "
                f"pass a batch [N, {', '.join(map(str, expected))}]"
            )

    def _add_values(self, images: Tensor, codec: InputCodec) -> Tensor:
        origin, threat_model = codec.decode(images), codec.threat_model
        eps = codec.round_budget(images.new_full((len(images),), self.eps, dtype=torch.float64))
        x = threat_model.project_(origin + self.values.detach().to(origin), origin, eps)
        if not threat_model.is_elementwise:  # `encode` would enlarge a clipped one up to `eps`.
            eps = eps.minimum(threat_model.compute_distance((x - origin).flatten(1).double()))
        return codec.encode(x, origin, Samples(images, None, eps))

    def _paste_values(
        self, images: Tensor, codec: InputCodec, keys: Tensor, transform: bool
    ) -> Tensor:
        origin = codec.decode(images)
        values = self.values.detach().to(origin).clamp(*codec.bounds)
        placement = patch.Placement.draw(keys, int(self.eps), origin, self.transform_ranges)
        if transform:
            x, is_covered = placement.paste_transformed(origin, values, codec.bounds)
        else:
            x, is_covered = placement.paste_upright(origin, values)
        return codec.round_to_stored(x, origin, images).where(is_covered, images)

    def _get_png_levels(self) -> Tensor:
        if self.norm == "patch" and len(self.values) in files.PNG_CHANNEL_COUNTS:
            levels = patch.convert_to_levels(self.values, self.bounds)
            if torch.equal(patch.convert_from_levels(levels, self.bounds), self.values):
                return levels
        raise ValueError(
            "a PNG holds only a patch of 1 or 3 channels in whole 8-bit levels, not norm="
            f"{self.norm!r} with these values of shape {tuple(self.values.shape)}: use .npz"
        )
