"""Adds the perturbation's file to an output directory's protection and publication."""

import hashlib
import os
from pathlib import Path

from ..storage import layout
from ..storage.directory import NEW, OutputDirectory

PATCH_FILE, ARRAY_FILE = "patch.png", "perturbation.npz"


def compute_checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class PerturbationFile:
    """The file `name` beside results.json, which records its name and checksum."""

    def __init__(self, directory: OutputDirectory, name: str) -> None:
        self.directory, self.name = directory, name
        self.path, self.staged_path = directory.path / name, directory.path / NEW / name

    def list_replaced_paths(self) -> list[Path]:
        return [self.path, *filter(None, [self._find_earlier_file()])]

    def validate_destination(self) -> None:
        """Raise if this run would replace a file that the command did not write."""
        if os.path.lexists(self.path) and self.path != self._find_earlier_file():
            raise ValueError(
                f"{self.path} is not the file that {layout.RESULTS} there describes; move it, or "
                "choose another --out"
            )

    def publish(self) -> None:
        """Publish the staged file with the staged results. A failure restores the earlier file."""
        self.validate_destination()
        earlier = self._find_earlier_file()
        earlier_content = earlier.read_bytes() if earlier == self.path else None
        self.staged_path.replace(self.path)
        try:
            self.directory.publish()
        finally:
            if self._find_earlier_file() != self.path:
                self._restore_content(earlier_content)
        if earlier and earlier != self.path:
            earlier.unlink()

    def _restore_content(self, content: bytes | None) -> None:
        if content is None:
            self.path.unlink()
        else:
            self.directory.write_atomically(self.name, content)

    def _find_earlier_file(self) -> Path | None:
        """The file that results.json describes, if it is unchanged."""
        results = layout.read_json(self.directory.path / layout.RESULTS)
        if results.get("file") not in (PATCH_FILE, ARRAY_FILE):
            return None
        path = self.directory.path / results["file"]
        is_intact = path.is_file() and compute_checksum(path) == results.get("file_checksum")
        return path if is_intact else None
