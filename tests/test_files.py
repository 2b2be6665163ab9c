"""Files that appear only when whole."""

import os

import pytest

from tokenmill import files


def test_a_file_is_replaced_through_its_link(tmp_path):
    (link := tmp_path / "link").symlink_to(file := tmp_path / "file")
    for contents in (b"old", b"new"):
        files.write_atomically(link, contents)
        assert file.read_bytes() == contents
    assert (link.is_symlink(), set(tmp_path.iterdir())) == (True, {file, link})


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(path):
        raise OSError("No space left on device")

    (file := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(files, "flush", fail)
    with pytest.raises(OSError, match="No space left"):
        files.write_atomically(file, b"new")
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (b"old", [file])
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        files.write_atomically(tmp_path / "absent" / "file", b"new")


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_atomically(pipe, b"new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


def test_a_folder_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    target, flushed = tmp_path / "folder", []
    monkeypatch.setattr(files, "flush", lambda path: flushed.append((path, target.exists())))
    with files.new_folder(target) as partial:
        (partial / "file").touch()
    assert flushed == [(partial / "file", False), (partial, False), (tmp_path, True)]
