"""`UniversalPerturbation`: exact budgets, a patch's geometry, and lossless files."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tests import assets, toys
from thundernna_ext import UniversalPerturbation
from thundernna_ext.universal.patch import Placement, TransformRanges

DTYPES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPE = (3, 9, 12)


def create_images(dtype=torch.float32, seed=0, device="cpu", count=4):
    levels = torch.randint(-30, 286, (count, *SHAPE), generator=torch.Generator().manual_seed(seed))
    levels = levels.clamp(0, 255).to(device)
    return levels.byte() if dtype == torch.uint8 else (levels / 255).to(dtype)


def create_perturbation(norm, eps, seed=0, channel_count=3, **fields):
    shape = (channel_count, eps, eps) if norm == "patch" else SHAPE
    return UniversalPerturbation(torch.zeros(shape), eps, norm, **fields).randomize(seed)


def convert_to_unit(images):
    return images.double() / (255 if images.dtype == torch.uint8 else 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@settings(max_examples=10)
@given(eps=st.floats(0.01, 0.6), seed=st.integers(0, 99))
def test_the_budget_is_exact(device, dtype, norm, eps, seed):
    images = create_images(dtype, seed, device).contiguous(memory_format=torch.channels_last)
    original, perturbation = images.clone(), create_perturbation(norm, eps, seed)
    result = perturbation.apply(images)
    assert (result.dtype, result.stride()) == (dtype, images.stride())
    assert torch.equal(images, original)
    distance = toys.compute_distance(result, images, norm) / (255 if dtype == torch.uint8 else 1)
    assert (distance <= eps + 1e-6 * (dtype == torch.uint8 and norm == "linf")).all()
    expected = (convert_to_unit(images) + perturbation.values.to(device)).clamp(0, 1)
    result = convert_to_unit(result)
    assert result.min() >= 0 and result.max() <= 1
    assert (result - expected).abs().max() <= (1e-6 if dtype.itemsize > 2 else 2 / 255)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=10)
@given(side=st.integers(1, 9), seed=st.integers(0, 99))
def test_a_patch_replaces_exactly_one_square(device, dtype, side, seed):
    images, patch = create_images(dtype, seed, device), create_perturbation("patch", side, seed)
    values = (patch.values * 255).round() if dtype == torch.uint8 else patch.values

    def paste_at(image, row, column):
        pasted = image.clone()
        pasted[:, row : row + side, column : column + side] = values.to(image)
        return pasted

    corners = list(np.ndindex(SHAPE[1] - side + 1, SHAPE[2] - side + 1))
    for image, result in zip(images, patch.apply(images, seed), strict=True):
        assert any(torch.equal(result, paste_at(image, *corner)) for corner in corners)


@pytest.mark.parametrize("transform", [False, True])
def test_a_placement_depends_on_the_seed_and_the_index(transform):
    images, patch, state = create_images(), create_perturbation("patch", 3), torch.get_rng_state()
    expected = patch.apply(images, 1, transform=transform)
    assert torch.equal(
        patch.apply(images[2:], 1, transform=transform, indices=[2, 3]), expected[2:]
    )
    assert not torch.equal(patch.apply(images, 2, transform=transform), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_patch_reaches_every_position():
    patch = UniversalPerturbation(torch.ones(1, 2, 2), 2, "patch")
    assert len(patch.apply(torch.zeros(300, 1, 4, 5), 0).unique(dim=0)) == 3 * 4


def test_transforms_follow_their_ranges(device):
    def apply_transformed(values, images, *ranges):
        patch = UniversalPerturbation(values, 8, "patch", transform_ranges=TransformRanges(*ranges))
        return patch.apply(images, 0, transform=True), patch.apply(images, 0)

    values = create_perturbation("patch", 8).values
    identity = apply_transformed(values, create_images(device=device), 0, (1, 1), (1, 1))
    torch.testing.assert_close(*identity)
    black, white = torch.zeros(50, 1, 12, 14, device=device), torch.ones(1, 8, 8)
    dimmed, upright = apply_transformed(white, black, 0, (1, 1), (0.5, 0.5))
    torch.testing.assert_close(dimmed, upright / 2)
    rotated = apply_transformed(white, black, 45, (0.5, 0.5), (1, 1))[0]
    assert (rotated.sum((1, 2, 3)) - 16).abs().max() < 1.5
    assert rotated.any(2).sum(2).max() > 4  # The covered columns.


def test_the_patch_gradient_follows_autograd(device):
    generator = torch.Generator().manual_seed(0)
    images, grad = torch.randn(2, 6, 3, 30, 40, generator=generator).to(device)
    values = torch.full((3, 12, 12), 0.5, device=device, requires_grad=True)
    placement = Placement.draw(torch.arange(6, device=device), 12, images, TransformRanges(90))
    pasted = placement.paste_transformed(images.sigmoid(), values, (0, 1))[0]
    (expected,) = torch.autograd.grad(pasted, values, grad)
    actual = placement.compute_patch_gradient(grad).sum(0)
    assert (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5), ("patch", 4)])
def test_normalized_images_change_as_their_pixels_do(norm, eps):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in assets.IMAGENET.values())
    images, normalization = create_images(), (assets.MEAN, assets.STD)
    result = create_perturbation(norm, eps, normalization=normalization).apply(
        (images - mean) / std, 0
    )
    torch.testing.assert_close(result * std + mean, create_perturbation(norm, eps).apply(images, 0))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("patch.png", {"norm": "patch", "eps": 5, "target": 3}),
        ("gray.PNG", {"norm": "patch", "eps": 4, "channel_count": 1, "bounds": (-1, 1)}),
        ("bands.npz", {"norm": "patch", "eps": 4, "channel_count": 5}),
        ("new/linf.npz", {"norm": "linf", "eps": 10 / 255, "bounds": None}),
        ("no_suffix", {"norm": "l2", "eps": 0.5, "normalization": (assets.MEAN, assets.STD)}),
        ("channels.npz", {"norm": "linf", "eps": 0.1, "bounds": (0, torch.ones(3, 1, 1))}),
    ],
)
def test_a_file_is_lossless(tmp_path, name, arguments):
    saved = create_perturbation(**arguments, transform_ranges=TransformRanges(5, (0.5, 1)))
    saved.save(str(tmp_path / name))
    loaded = UniversalPerturbation.load(tmp_path / name)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert torch.equal(loaded.values, saved.values) and repr(loaded) == repr(saved)
    images = torch.full((2, len(saved.values), *SHAPE[1:]), 0.5)
    assert torch.equal(loaded.apply(images, 0), saved.apply(images, 0))


def test_a_png_is_a_plain_image_of_the_patch(tmp_path):
    patch = create_perturbation("patch", 5)
    patch.save(tmp_path / "patch.png")
    pixels = np.array(Image.open(tmp_path / "patch.png"))
    assert torch.equal(torch.from_numpy(pixels).permute(2, 0, 1) / 255, patch.values)
    Image.fromarray(pixels).save(tmp_path / "edited.png")
    assert torch.equal(UniversalPerturbation.load(tmp_path / "edited.png").values, patch.values)


def test_a_png_from_an_image_editor_loads(tmp_path):
    patch = create_perturbation("patch", 5)
    patch.save(tmp_path / "patch.png")
    with Image.open(tmp_path / "patch.png") as image:
        metadata = PngInfo()
        for key, text in image.text.items():
            metadata.add_text(key, text)
        edited = image.convert("RGBA").resize((10, 10), Image.Resampling.NEAREST)
    edited.save(tmp_path / "edited.png", pnginfo=metadata)
    loaded = UniversalPerturbation.load(tmp_path / "edited.png")
    assert loaded.eps == 10 and torch.equal(loaded.values[:, ::2, ::2], patch.values)


@pytest.mark.parametrize(
    ("perturbation", "name"),
    [
        (create_perturbation("linf", 0.1), "a.png"),
        (create_perturbation("patch", 3), "a.jpg"),
        (create_perturbation("patch", 3, channel_count=2), "a.png"),
        (UniversalPerturbation(torch.full((3, 2, 2), 0.5), 2, "patch"), "a.png"),
    ],
)
def test_a_lossy_file_is_refused(tmp_path, perturbation, name):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(ValueError, match=r"\.npz"):
        perturbation.save(tmp_path / name)
    assert (tmp_path / name).read_text() == "earlier"


def test_other_files_are_refused(tmp_path):
    create_perturbation("linf", 0.1).save(tmp_path / "whole.npz")
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:500])
    (tmp_path / "empty.npz").touch()
    np.savez(tmp_path / "pickled.npz", values=np.array([print]), metadata="{}")
    np.savez(tmp_path / "newer.npz", values=np.zeros(3), metadata='{"format": 2}')
    np.savez(tmp_path / "images.npz", x=np.zeros(3))
    Image.new("RGB", (4, 5)).save(tmp_path / "oblong.png")
    Image.new("RGBA", (4, 4)).save(tmp_path / "transparent.png")
    (tmp_path / "whole.npz").unlink()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=path.name):
            UniversalPerturbation.load(path)


@pytest.mark.parametrize(
    ("norm", "eps", "images", "message"),
    [
        ("linf", 0.1, create_images()[0], r"pass a batch \[N, 3, 9, 12\]"),
        ("linf", 0.1, create_images() * 255, "outside the bounds"),
        ("linf", 0.001, create_images(torch.uint8), "under the spacing"),
        ("patch", 10, create_images(), "larger than the 9x12"),
        ("patch", 3, create_images()[:, :1], r"pass a batch \[N, 3,"),
        ("patch", 3, create_images()[0], r"\[N, C, H, W\]"),
    ],
)
def test_unsuitable_images_are_refused(norm, eps, images, message):
    with pytest.raises(ValueError, match=message):
        create_perturbation(norm, eps).apply(images)


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.5), ("patch", 3)])
def test_an_empty_batch_stays_empty(norm, eps):
    assert create_perturbation(norm, eps).apply(create_images(count=0)).shape == (0, *SHAPE)
