"""A build's folder: saving that cannot lose anything, and reading that trusts nothing.

Several files cannot be replaced in one step, so the manifest decides which build a folder holds:

1. The new files are written to the staging folder, and the previous build's are linked there too.
2. A detour replaces the manifest. It points to the previous build's links, which frees the usual names.
3. The new files move to those names, and the new manifest moves last.
4. `_settle` tidies up. Whenever the steps stop short it undoes them, then or at the start of the next save.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from edgequant._errors import Error

from .manifest import FORMAT_VERSION, Manifest, checksum, is_file_name, parse, read_manifest, write_manifest

MANIFEST = "manifest.json"
REPORT = "report.json"
_IN_EVERY_BUILD = (REPORT, "report.txt", "report.html", "recipe.toml")
_STAGING = ".edgequant-saving"
_PREVIOUS = f"{_STAGING}/previous"
_NEXT = f"{_STAGING}/next"
_DETOUR = "save_was_interrupted"


def write_build(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold this manifest and these files, by name, or else leave it as it was."""
    description = write_manifest(manifest, {name: checksum(content) for name, content in files.items()})
    read_manifest(description, f"The manifest for {folder}")  # Never save what would not load.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _settle(folder)
            _refuse_foreign_files(folder, files)
            try:
                _replace_build(folder, {**files, MANIFEST: description})
            finally:
                with suppress(OSError):  # The folder holds a whole build either way, and the next save tries again.
                    _settle(folder)
    except OSError as error:
        raise Error(
            f"Could not save to {folder}: {error}. Any build that was there is still whole. "
            "Free some space or choose another folder."
        ) from error


def check_destination(folder: Path, names: Iterable[str] = ()) -> None:
    """Refuse now, before long work, a folder where saving a build with files of these names is sure to fail."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (os.access(nearest, os.R_OK | os.W_OK | os.X_OK) and nearest.is_dir()):
        raise Error(f"Cannot save to {folder}: {nearest} is not a folder that can be written to. Choose another.")
    _refuse_foreign_files(folder, (*names, *_IN_EVERY_BUILD))


def read_build(folder: Path) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and by name the files that it lists and the report, each checked against its checksum."""
    try:
        if not (folder / MANIFEST).exists():
            raise Error(f"{folder} is not a saved build: it has no {MANIFEST}. Give the folder that was saved to.")
        with _locked(folder):
            home = folder / _PREVIOUS if _DETOUR in parse(_read_inside(folder, folder / MANIFEST)) else folder
            manifest, checksums = read_manifest(_read_inside(folder, home / MANIFEST), str(home / MANIFEST))
            files = {name: _read_inside(folder, home / name) for name in (*manifest.files.values(), REPORT)}
    except OSError as error:
        raise Error(f"Could not read the build in {folder}: {error}. Check the path and its permissions.") from error
    for name, content in files.items():
        if (written := _as_written(content, checksums.get(name))) is None:
            raise Error(
                f"{home / name} is damaged or was changed: it does not match its checksum. "
                "Restore it, or compile and save again."
            )
        files[name] = written
    return manifest, files


def _as_written(content: bytes, expected: str | None) -> bytes | None:
    """The bytes with this checksum. A git checkout may have given text Windows' line ends."""
    return next((each for each in (content, content.replace(b"\r\n", b"\n")) if checksum(each) == expected), None)


def _read_inside(folder: Path, path: Path) -> bytes:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(folder)):
        raise Error(f"{path} is a link that leads outside the build's folder. Put the file itself there.")
    if not real.is_file():
        raise Error(f"{path} is missing from the build. Restore it, or compile and save again.")
    return real.read_bytes()


def _refuse_foreign_files(folder: Path, files: Iterable[str]) -> None:
    listed = _listing(folder / MANIFEST)
    ours = {*listed, MANIFEST} if listed else set()
    for name in (MANIFEST, *files):
        path = folder / name
        if os.path.lexists(path) and not (name in ours and _is_plain_file(path)):
            raise Error(
                f"Saving would overwrite {path}, which is not part of a build that this edgequant can read. "
                "Move it away, or choose another folder."
            )


def _replace_build(folder: Path, files: Mapping[str, bytes]) -> None:
    # The staged manifest stays behind, as the record of what this save may have put into the folder.
    (folder / _NEXT).mkdir(parents=True)
    for name, content in files.items():
        _write(folder / _NEXT / name, content)
    if previous := _listing(folder / MANIFEST):
        (folder / _PREVIOUS).mkdir()
        for name in (*previous, MANIFEST):
            if _is_plain_file(folder / name):
                _duplicate(folder / name, folder / _PREVIOUS / name)
        detour = parse((folder / MANIFEST).read_bytes())
        detour[_DETOUR] = True
        detour["files"] = {role: f"{_PREVIOUS}/{name}" for role, name in detour["files"].items()}
        _write(folder / _STAGING / "detour", json.dumps(detour).encode())
        _sync(folder / _PREVIOUS, folder / _STAGING)
        (folder / _STAGING / "detour").replace(folder / MANIFEST)
    _sync(folder / _NEXT, folder)
    _install(folder / _NEXT, folder)


def _install(staged: Path, folder: Path) -> None:
    """Put a staged build's files under their usual names, the manifest last. The staged build stays whole."""
    spare = folder / _STAGING / "spare"
    for path in sorted(staged.iterdir(), key=lambda path: (path.name == MANIFEST, path.name)):
        if path.name == MANIFEST:
            _sync(folder)
        spare.unlink(missing_ok=True)
        _duplicate(path, spare)
        spare.replace(folder / path.name)
    _sync(folder)


def _settle(folder: Path) -> None:
    """Undo a save that stopped short, then remove what belongs only to the build that gave way."""
    if not os.path.lexists(folder / _STAGING):
        return
    if any((folder / name).is_symlink() for name in (_STAGING, _PREVIOUS, _NEXT)):
        raise Error(f"{folder / _STAGING} is or holds a link, so saving did not make it. Move it away.")
    if _is_plain_file(folder / MANIFEST) and _DETOUR in parse((folder / MANIFEST).read_bytes()):
        _install(folder / _PREVIOUS, folder)
    current = _listing(folder / MANIFEST)
    for staged in (_PREVIOUS, _NEXT):
        for name, expected in _listing(folder / staged / MANIFEST).items():
            path = folder / name
            if name not in current and _is_plain_file(path) and _as_written(path.read_bytes(), expected) is not None:
                path.unlink()
    shutil.rmtree(folder / _STAGING)


def _listing(manifest: Path) -> dict[str, Any]:
    """The checksums, by file name, that a manifest of ours lists. Lenient, so that a damaged build can be replaced."""
    document = parse(manifest.read_bytes()) if _is_plain_file(manifest) else {}
    if document.get("format_version") not in range(1, FORMAT_VERSION + 1):
        return {}
    if not all(isinstance(document.get(key), dict) for key in ("files", "checksums")):
        return {}
    return {name: value for name, value in document["checksums"].items() if is_file_name(name) and name != MANIFEST}


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _write(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _duplicate(source: Path, copy: Path) -> None:
    try:
        os.link(source, copy)
    except OSError:  # FAT and some network drives have no hard links.
        _write(copy, source.read_bytes())


def _sync(*folders: Path) -> None:
    """Keep renames in order through a power cut, where the system lets a folder be flushed."""
    for folder in folders:
        with suppress(OSError), _descriptor(folder) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Take turns with other processes, where a folder can be locked. A lock file would need the right to write."""
    with ExitStack() as held:
        with suppress(OSError):
            lock_descriptor(held.enter_context(_descriptor(folder)))
        yield


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
