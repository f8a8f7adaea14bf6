import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgequant import Error
from edgequant._build import storage
from edgequant._build.manifest import Manifest

OLD = {"model.tflite": b"old model", "model.tosa": b"old only", "report.json": b"old report"}
NEW = {"model.tflite": b"new model", "model.pte": b"new only", "report.json": b"new report"}
THIRD = {"model.tflite": b"third model", "report.json": b"third report"}
CHANGES_TO_A_DISK = ("mkdir", "fsync", "link", "replace", "unlink", "rmdir")


def save(folder, files):
    roles = {name.split(".")[1]: name for name in files if name.startswith("model")}
    storage.write_build(folder, Manifest("litert", None, roles, (), (), None), files)


def held(folder):
    """The build that the folder holds, which a reader of the manifest alone must agree with."""
    manifest, files = storage.read_build(folder)
    for role, name in json.loads((folder / "manifest.json").read_text())["files"].items():
        assert (folder / name).read_bytes() == files[manifest.files[role]]
    return files


def names(folder):
    return {path.name for path in folder.iterdir()}


def prepare(folder, files):
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    if files:
        save(folder, files)
    return folder


def sabotage(set_attribute, step, fault, *, lasting=True):
    """Call `fault` before the `step`th change to the disk, and before every later one if it is lasting."""
    calls = []

    def wrap(real):
        def call(*args, **kwargs):
            calls.append(real)
            if len(calls) == step or (lasting and len(calls) > step):
                fault()
            return real(*args, **kwargs)

        return call

    for name in CHANGES_TO_A_DISK:
        set_attribute(os, name, wrap(getattr(os, name)))
    return calls


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_saving_replaces_the_previous_build_and_nothing_else(tmp_path):
    folder = prepare(tmp_path / "out", OLD)
    save(folder, NEW)
    assert held(folder) == NEW
    assert names(folder) == {*NEW, "manifest.json", "notes.txt"}


def test_a_stale_file_that_the_user_changed_is_kept(tmp_path):
    save(tmp_path, OLD)
    (tmp_path / "model.tosa").write_text("edited")
    save(tmp_path, NEW)
    assert (tmp_path / "model.tosa").read_text() == "edited"


@pytest.mark.parametrize(("previous", "name"), [(None, "manifest.json"), (None, "model.tflite"), (OLD, "model.pte")])
def test_a_file_of_someone_else_is_not_overwritten(tmp_path, previous, name):
    folder = prepare(tmp_path / "out", previous)
    (folder / name).write_text("{}")
    before = names(folder)
    with pytest.raises(Error, match=f"would overwrite .*{name}"):
        save(folder, NEW)
    assert (folder / name).read_text() == "{}" and names(folder) == before


def test_a_manifest_cannot_make_saving_delete_a_file_elsewhere(tmp_path):
    folder = prepare(tmp_path / "out", OLD)
    (tmp_path / "precious").write_bytes(b"x")
    document = json.loads((folder / "manifest.json").read_text())
    document["checksums"]["../precious"] = storage.checksum(b"x")
    (folder / "manifest.json").write_text(json.dumps(document))
    save(folder, NEW)
    assert (tmp_path / "precious").exists() and held(folder) == NEW


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("lasting", [True, False])
def test_a_full_disk_at_any_step_leaves_the_previous_build(tmp_path, monkeypatch, lasting, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", disk_full)
    failures = 0
    for step in itertools.count(1):
        folder = prepare(tmp_path / str(step), OLD)
        with monkeypatch.context() as patch:
            calls = sabotage(patch.setattr, step, disk_full, lasting=lasting)
            try:
                save(folder, NEW)
                expected = NEW
            except Error as error:
                assert "No space left" in str(error)
                expected, failures = OLD, failures + 1
        assert held(folder) == expected
        if expected is OLD and not lasting:
            assert names(folder) == {*OLD, "manifest.json", "notes.txt"}
        save(folder, THIRD)
        assert held(folder) == THIRD and names(folder) == {*THIRD, "manifest.json", "notes.txt"}
        if len(calls) < step:
            break
    assert failures > 10


def kill_a_save_at_each_step(root, previous):
    """Runs in a process of its own, where forking is safe."""
    os.fsync = lambda descriptor: None
    for step in itertools.count(1):
        folder = prepare(Path(root, str(step)), previous)
        if (child := os.fork()) == 0:
            sabotage(setattr, step, lambda: os.kill(os.getpid(), 9))
            save(folder, NEW)
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            return


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("previous", [OLD, None])
def test_a_kill_at_any_step_leaves_a_whole_build_and_the_next_save_tidies_up(tmp_path, previous):
    script = f"import runpy; runpy.run_path({__file__!r})['kill_a_save_at_each_step']({str(tmp_path)!r}, {previous!r})"
    subprocess.run([sys.executable, "-c", script], check=True)
    outcomes = []
    for folder in sorted(tmp_path.iterdir(), key=lambda path: int(path.name)):
        outcomes.append(held(folder) if (folder / "manifest.json").exists() else None)
        save(folder, THIRD)
        assert held(folder) == THIRD and names(folder) == {*THIRD, "manifest.json", "notes.txt"}
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [previous, NEW]
    assert outcomes.count(previous) > 10


@pytest.mark.parametrize("name", OLD)
def test_damage_is_named_and_saving_again_mends_it(tmp_path, name):
    save(tmp_path, OLD)
    (tmp_path / name).write_bytes(OLD[name][:-1] + b"!")
    with pytest.raises(Error, match=f"{name} is damaged"):
        held(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(Error, match=f"{name} is missing"):
        held(tmp_path)
    save(tmp_path, OLD)
    assert held(tmp_path) == OLD


@pytest.mark.parametrize("name", ["model.tflite", "manifest.json", "report.json"])
def test_a_link_out_of_the_folder_is_neither_read_nor_written(tmp_path, name):
    folder = prepare(tmp_path / "out", OLD)
    shutil.move(folder / name, tmp_path / name)
    (folder / name).symlink_to(tmp_path / name)
    with pytest.raises(Error, match="outside the build's folder"):
        held(folder)
    with pytest.raises(Error, match="would overwrite"):
        save(folder, NEW)


def test_the_folder_itself_may_be_a_link(tmp_path):
    (tmp_path / "link").symlink_to(prepare(tmp_path / "out", OLD))
    save(tmp_path / "link", NEW)
    assert held(tmp_path / "link") == NEW


def test_a_path_that_is_no_folder_is_an_error(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(Error, match="Could not save"):
        save(tmp_path / "file", NEW)
    for path in ("file", "absent"):
        with pytest.raises(Error, match="not a saved build"):
            held(tmp_path / path)
