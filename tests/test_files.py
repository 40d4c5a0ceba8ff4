"""Writing a file harms nothing that was there."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import gluon_cdopt as gc
from gluon_cdopt._files import write_files
from tests.support import normal, ready

import mxnet as mx
import pytest


def save_states(path):
    gc.ManifoldTrainer(ready(mx.gluon.nn.Dense(2, in_units=3)).collect_params(), "adam").save_states(path)


def save_adapter(path):
    gc.parametrize(ready(mx.gluon.nn.Dense(2, in_units=3)), "weight", gc.maps.LowRank(1)).save(path)


def export_onnx(path):
    gc.export_onnx(ready(mx.gluon.nn.Dense(2, in_units=3)), path, normal(2, 3))


over_writers = pytest.mark.parametrize("write", [save_states, save_adapter, export_onnx])


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


@over_writers
def test_a_file_keeps_its_mode_and_its_link(write, old):
    old.chmod(0o600)
    link = old.with_name("link")
    link.symlink_to(old)
    write(str(link))
    assert link.is_symlink() and old.read_bytes() != b"old"
    assert stat.S_IMODE(old.stat().st_mode) == 0o600
    assert sorted(os.listdir(old.parent)) == ["file", "link"]


@over_writers
def test_a_new_file_gets_the_usual_mode(write, old):
    write(old.with_name("new"))
    assert old.with_name("new").stat().st_mode == old.stat().st_mode


@over_writers
def test_a_named_pipe_is_written_to(write, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write, pipe).result(timeout=60)
    assert pipe.is_fifo() and os.read(reader, 100)
    os.close(reader)


@over_writers
def test_a_full_disk_leaves_the_last_file(write, old, monkeypatch):
    def no_space(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        write(old)
    assert old.read_bytes() == b"old" and os.listdir(old.parent) == ["file"]


def test_several_files_are_replaced_together_or_not_at_all(old):
    with pytest.raises(FileNotFoundError, match="missing"):
        write_files({old: b"new", old.parent / "missing" / "file": b"new"})
    assert old.read_bytes() == b"old"


def test_a_read_only_file_is_not_replaced(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to any file.
    with pytest.raises(PermissionError, match="read-only"):
        write_files({old: b"new"})
    assert old.read_bytes() == b"old"
