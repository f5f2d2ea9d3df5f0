"""A tensor and its JSON metadata as a PNG or a NumPy archive. Neither can hold pickled code."""

import io
import json
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FILE_FORMAT = 1
PNG_CHANNEL_COUNTS = (1, 3)
_PNG_SIGNATURE, _ZIP_SIGNATURE = b"\x89PNG", b"PK\x03\x04"
_METADATA_KEY = "thundernna_ext"
_DECODER_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, KeyError, TypeError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
Metadata = dict[str, Any]


def encode_png(levels: Tensor, metadata: Metadata) -> bytes:
    """`levels` is uint8 [C, H, W]. The metadata goes into a text chunk."""
    from PIL import Image, PngImagePlugin

    info, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    info.add_text(_METADATA_KEY, _encode_metadata(metadata))
    image = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy())
    image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def encode_archive(values: Tensor, metadata: Metadata) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, values=values.cpu().numpy(), metadata=_encode_metadata(metadata))
    return buffer.getvalue()


def write_atomically(path: Path, content: bytes) -> None:
    """A failure leaves an earlier file intact."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_file(path: Path) -> tuple[Tensor, Metadata]:
    """A PNG gives uint8 levels, and empty metadata if an editor has dropped the text chunk."""
    content = path.read_bytes()
    if not content.startswith((_PNG_SIGNATURE, _ZIP_SIGNATURE)):
        raise ValueError(f"{path} is neither a PNG nor a NumPy archive")
    try:
        decode = _decode_png if content.startswith(_PNG_SIGNATURE) else _decode_archive
        values, text = decode(io.BytesIO(content))
        metadata = dict(json.loads(text)) if text else {"format": FILE_FORMAT}
    except _DECODER_ERRORS as error:
        raise ValueError(f"{path} is corrupt or holds no universal perturbation: {error}") from None
    if (file_format := metadata.pop("format", None)) != FILE_FORMAT:
        raise ValueError(f"{path} has the unknown format {file_format!r}: upgrade thundernna_ext")
    return values, metadata


def _encode_metadata(metadata: Metadata) -> str:
    return json.dumps({"format": FILE_FORMAT, **metadata}, default=lambda array: array.tolist())


def _decode_png(file: io.BytesIO) -> tuple[Tensor, str]:
    from PIL import Image

    with Image.open(file) as image:
        if image.mode.startswith("I") or np.array(image.convert("RGBA"))[..., 3].min() < 255:
            raise ValueError("it has 16 bits or transparency; save it as opaque 8-bit gray or RGB")
        pixels = np.array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
        levels = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
        return levels.contiguous(), image.info.get(_METADATA_KEY, "")


def _decode_archive(file: io.BytesIO) -> tuple[Tensor, str]:
    with np.load(file, allow_pickle=False) as archive:
        return torch.from_numpy(archive["values"]), str(archive["metadata"])
