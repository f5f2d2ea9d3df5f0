"""The output directory: one run holds its lock, and replaces its results in one transaction.

New files are staged under .progress/staged/new. Publishing logs a list of renames, applies it, and
commits by renaming the staging directory. An uncommitted log is rolled back.
"""

import csv
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from thundernna_ext.evaluation.distributed import DistributedContext

from . import layout
from .dependencies import find_dependent_path
from .layout import DATA_FILE_PATTERNS, IMAGES, PROGRESS, REPORT, RESULTS, SAMPLES, SETTINGS, Column

LOCK, OWNER = f"{PROGRESS}/lock", f"{PROGRESS}/owner"
STAGED, COMMITTED = f"{PROGRESS}/staged", f"{PROGRESS}/committed"
NEW, OLD, RENAME_LOG = f"{STAGED}/new", f"{STAGED}/old", f"{STAGED}/renames.json"


class OutputDirectory:
    """Ranks may or may not share a disk. On each disk, the lowest rank is the owner."""

    def __init__(self, path: Path, context: DistributedContext, overwrite: bool) -> None:
        self.path, self.context, self.overwrite = path, context, overwrite
        self.is_owner = False

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file; name a directory")
        run_id = self.context.all_gather(uuid.uuid4().hex)[0]
        with ExitStack() as stack:
            for rank in range(self.context.world_size):
                if rank == self.context.rank:
                    self._lock_disk(run_id, stack)
                self.context.barrier()
            yield

    def _lock_disk(self, run_id: str, stack: ExitStack) -> None:
        progress = self.path / PROGRESS
        created = [path for path in progress.absolute().parents if not path.exists()]
        progress.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK)
            lock.acquire(blocking=False)
        except Timeout:
            if layout.read_json(self.path / OWNER).get("run") == run_id:
                return
            raise ValueError(
                f"{self.path} is locked by another run in progress; wait for it to finish, or "
                "choose another --out"
            ) from None
        self.is_owner = True
        stack.callback(_remove_paths, Path.rmdir, [progress, *created])
        stack.callback(lock.release)
        stack.callback(_remove_paths, Path.unlink, [self.path / OWNER, self.path / LOCK])
        if (self.path / COMMITTED).exists():
            self.discard_progress()
        self._roll_back()
        (self.path / OWNER).write_text(json.dumps({"run": run_id}))

    def validate_inputs(self, paths: Iterable[Path], image_names: Iterable[str] = ()) -> None:
        """Raise if the run could delete or replace one of `paths`, or a link that leads to it.

        Call it before `acquire_lock` too, which rolls back an interrupted transaction.
        """
        names = [RESULTS, REPORT, SAMPLES, PROGRESS, *self._partition_images()[0]]
        names += self._list_saved_files()
        names += (f"{IMAGES}/{name}" for name in image_names)
        names += chain.from_iterable(self._read_rename_log())
        entries = chain((self.path / name for name in names), [(self.path / PROGRESS).resolve()])
        if path := find_dependent_path(paths, entries):
            raise ValueError(
                f"{path} is both read and replaced by a run in {self.path}; choose another --out"
            )

    def validate_results(self) -> None:
        """Raise if this run would replace a user's file, or earlier results without --overwrite."""
        existing = [name for name in (RESULTS, REPORT, SAMPLES) if self._has_entry(name)]
        for path in map(self.path.joinpath, existing):
            if not layout.is_command_output(path):
                raise ValueError(f"{path} was not written by thundernna; choose another --out")
        if existing and not self.overwrite and not self._has_entry(SETTINGS):
            raise ValueError(
                f"{self.path} holds earlier results ({existing[0]}); choose another --out, or "
                "pass --overwrite to replace them"
            )

    def validate_image_names(self, names: Collection[str]) -> None:
        """Raise if saving images under `names` would mix them with a user's files."""
        if not names or layout.has_format_1_attack(self.path):
            return
        saved, foreign = self._partition_images()
        conflicts = self._find_conflicts((f"{IMAGES}/{name}" for name in names), saved)
        if foreign and (conflicts or not saved):
            raise ValueError(
                f"{self.path / IMAGES} holds files that no attack wrote "
                f"({min(conflicts or foreign)}); move them, or choose another --out"
            )

    def validate_file_name(self, name: str) -> None:
        """Raise if saving a data file under `name` would replace a user's file."""
        if self._find_conflicts([name], self._list_saved_files()):
            raise ValueError(
                f"{self.path / name} is not the file that {RESULTS} there describes; move it, or "
                "choose another --out"
            )

    def _list_saved_files(self) -> list[str]:
        return [path.name for path in _find_data_files(self.path) if layout.is_saved_file(path)]

    def _has_entry(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def _find_conflicts(self, names: Iterable[str], saved: Iterable[str]) -> list[str]:
        """Return the `names` that exist, also behind a directory link, and are not `saved`."""
        return list(filter(self._has_entry, set(names).difference(saved)))

    def _partition_images(self) -> tuple[list[str], list[str]]:
        """Split the files under images/ into those that the last run saved and all others."""
        saved_names = layout.read_saved_image_names(self.path)
        saved: list[str] = []
        foreign: list[str] = []
        for name in _list_files(self.path, IMAGES):
            (saved if layout.escape_name(name) in saved_names else foreign).append(name)
        return saved, foreign

    def write_atomically(self, name: str, content: bytes) -> None:
        temporary = self.path / PROGRESS / f"{uuid.uuid4().hex}.tmp"
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            temporary.replace(self.path / name)
        finally:
            temporary.unlink(missing_ok=True)

    def stage_file(self, name: str, content: bytes) -> None:
        self.write_atomically(f"{NEW}/{name}", content)

    def stage_data_files(self, files: Iterable[tuple[str, bytes]]) -> dict[str, str]:
        """Return each name's checksum, which results.json must hold under "files"."""
        checksums = {}
        for name, content in files:
            self.stage_file(name, content)
            checksums[name] = layout.compute_checksum(self.path / NEW / name)
        return checksums

    def stage_results(self, report: str, columns: Iterable[Column], summary: object) -> None:
        with self._open_staged_text(REPORT) as file:
            file.write(report)
        with self._open_staged_text(SAMPLES) as file:
            headings, cells = zip(*columns, strict=True)
            csv.writer(file).writerows(chain([headings], zip(*cells, strict=True)))
        with self._open_staged_text(RESULTS) as file:
            print(json.dumps(summary, indent=2, allow_nan=False), file=file)

    @contextmanager
    def _open_staged_text(self, name: str) -> Iterator[TextIO]:
        path = self.path / NEW / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # A full disk must fail here, while the old results exist.

    def count_staged_images(self) -> int:
        return sum(1 for _ in _list_files(self.path / NEW, IMAGES)) if self.is_owner else 0

    def publish(self) -> None:
        """Replace the earlier results with the staged files, and delete the checkpoint."""
        saved, foreign = self._partition_images()
        # results.json is the first to leave and the last to arrive, so it marks a complete set.
        old_names, new_names = [RESULTS, REPORT, SAMPLES], [SAMPLES, REPORT, RESULTS]
        old_names += self._list_saved_files()
        for path in _find_data_files(self.path / NEW):
            self.validate_file_name(path.name)
            new_names.insert(0, path.name)
        if foreign or (self.path / IMAGES).is_symlink():
            staged_images = list(_list_files(self.path / NEW, IMAGES))
            if conflicts := self._find_conflicts(staged_images, saved):
                raise ValueError(f"{self.path / min(conflicts)} would be overwritten; move it")
            old_names, new_names = old_names + saved, staged_images + new_names
        elif saved or (self.path / NEW / IMAGES).exists():
            old_names, new_names = [*old_names, IMAGES], [IMAGES, *new_names]
        renames = [(name, f"{OLD}/{name}") for name in old_names] + [
            (f"{NEW}/{name}", name) for name in new_names
        ]
        renames = [pair for pair in renames if self._has_entry(pair[0])]
        self.write_atomically(RENAME_LOG, json.dumps({"renames": renames}).encode())
        try:
            for source, destination in renames:
                self._rename(source, destination)
            self._rename(STAGED, COMMITTED)
        finally:
            self._roll_back()
        self.discard_progress()

    def _read_rename_log(self) -> list[list[str]]:
        return layout.read_json(self.path / RENAME_LOG).get("renames", [])

    def _roll_back(self) -> None:
        for source, destination in reversed(self._read_rename_log()):
            if self._has_entry(destination) and not self._has_entry(source):
                self._rename(destination, source)
        (self.path / RENAME_LOG).unlink(missing_ok=True)

    def _rename(self, source: str, destination: str) -> None:
        (self.path / destination).parent.mkdir(parents=True, exist_ok=True)
        if (self.path / IMAGES).is_symlink():  # It may lead to another file system.
            shutil.move(self.path / source, self.path / destination)
        else:
            os.replace(self.path / source, self.path / destination)

    def discard_progress(self) -> None:
        """Delete the checkpoint and the staged files, and nothing else in .progress/."""
        (self.path / SETTINGS).unlink(missing_ok=True)
        index = "[0-9]" * 12
        for pattern in (f"{index}.part", f"{index}.*.audit", "[0-9a-f]" * 32 + ".tmp"):
            for path in list((self.path / PROGRESS).glob(pattern)):
                path.unlink()
        for name in (STAGED, COMMITTED):
            if (self.path / name).exists():
                shutil.rmtree(self.path / name)


def _find_data_files(root: Path) -> list[Path]:
    return [path for pattern in DATA_FILE_PATTERNS for path in root.glob(pattern)]


def _list_files(root: Path, name: str) -> Iterator[str]:
    """Yield the paths, relative to `root`, of the files and links below `root / name`."""
    for directory, _, files in (root / name).walk():
        prefix = directory.relative_to(root).as_posix()
        yield from (f"{prefix}/{file}" for file in files)


def _remove_paths(remove: Callable[[Path], None], paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # A directory that is not empty, or an open file on Windows.
            remove(path)
