"""Checkpoints, exports and ranks."""

import hashlib
import itertools
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

from tokenmill import embedding as e
from tokenmill.embedding import _contents, _files, _shards

from ..parallel.threads import on_ranks
from ..tiers import mostly_exhaustive

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(_contents, "FILE_BYTES", 2000)


def make(group=None, dim=3, optimizer=e.Adam(0.1)):  # noqa: B008
    admission = e.Admission(2, default_key=-(2**63))
    users = e.HashEmbedding(dim, optimizer, admission=admission, steps_to_live=3, group=group)
    return nn.ModuleDict({"users": users, "countries": e.MappedEmbedding(9, 2, group=group)})


def train(model, steps, group=None):
    rank, ranks = (group.rank(), group.size()) if group else (0, 1)
    for step in steps:
        keys = torch.from_numpy(np.random.default_rng(step).integers(0, 70, 24) * -(10**15)).chunk(ranks)[rank]
        model["countries"](keys % 13)
        (model["users"](keys).sub(1).square().mean() + model["users"].bags(keys.view(-1, 2)).mean()).backward()
    return model


def contents(*models):
    keys, rows = (torch.cat(parts) for parts in zip(*(model["users"].items() for model in models), strict=True))
    return keys.sort().values, rows[keys.argsort()], dict(models[-1]["countries"].state_dict())


def assert_same(ours, theirs, atol=0):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


def loaded(folder, model=None, **options):
    e.load(model := make() if model is None else model, folder, **options)
    return model


def test_resuming_equals_never_stopping(tmp_path):
    e.save(train(make(), range(7)), tmp_path)
    expected = contents(train(make(), range(14)))
    assert_same(contents(train(loaded(tmp_path), range(7, 14))), expected)
    assert_same(contents(train(loaded(tmp_path, train(make(), range(30, 50)), clear=True), range(7, 14))), expected)
    assert_same(contents(loaded(tmp_path, make(optimizer=None))), contents(train(make(), range(7))))


def test_an_export_and_its_increments_equal_the_live_table(tmp_path):
    folder, checkpoint, served = tmp_path / "export", tmp_path / "checkpoint", make(optimizer=None)
    e.export(live := train(make(), range(4)), folder)
    for start, stop in itertools.pairwise([4, 4, 5, 7, 12, 13, 21]):
        e.save(train(live, range(start, stop)), checkpoint)
        live = loaded(checkpoint)  # which knows what has changed since the export
        live["users"].evict(2 if stop == 13 else 9)
        e.export(live, folder, incremental=True)
        assert_same(contents(loaded(folder)), contents(live))
        assert_same(contents(loaded(folder, served)), contents(live))
    parts = json.loads((folder / "embedding.json").read_text())["parts"]
    assert parts[1]["users"]["files"] == []
    for file in parts[0]["users"]["files"]:
        (folder / file["name"]).unlink()
    loaded(folder, served, clear=True)  # it reads no part twice


def test_loading_keeps_other_keys_unless_told(tmp_path):
    one, other = e.HashEmbedding(1), e.HashEmbedding(1)
    one.assign(torch.tensor([1, 2]), torch.ones(2, 1))
    other.assign(torch.tensor([2, 3]), torch.zeros(2, 1))
    e.export(one, tmp_path)
    e.load(other, tmp_path)
    assert other(torch.tensor([1, 2, 3])).flatten().tolist() == [1, 1, 0]
    e.load(other, tmp_path, clear=True)
    assert other.items()[0].tolist() == [1, 2]


@pytest.mark.parametrize("own_steps", [1, 25])
def test_other_keys_keep_their_age(tmp_path, own_steps):
    def run(table, key, steps):
        for _ in range(steps):
            table(torch.tensor([key])).sum().backward()
        return table

    e.save(run(e.HashEmbedding(1, e.SGD()), 2, 5), tmp_path)
    table = loaded(tmp_path, run(e.HashEmbedding(1, e.SGD(), steps_to_live=2), 1, own_steps))
    assert run(table, 2, 2).items()[0].tolist() == [1, 2]
    assert run(table, 2, 1).items()[0].tolist() == [2]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_to_the_rows_of_one(ranks):
    models = on_ranks(ranks, lambda group: train(make(group), range(9), group))
    assert_same(contents(*models), contents(train(make(), range(9))), atol=1e-5)
    assert all(model["users"].count() for model in models)
    assert_same(models[0]["countries"].state_dict(), models[1]["countries"].state_dict())


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2), (2, 2)])
def test_files_of_some_ranks_load_on_others(tmp_path, before, after):
    def first(group):
        e.export(model := train(make(group), range(3), group), tmp_path / "export")
        e.save(train(model, range(3, 8), group), tmp_path / "checkpoint")

    def second(group):
        model = train(loaded(tmp_path / "checkpoint", make(group)), range(8, 10), group)
        e.export(model, tmp_path / "export", incremental=True)
        return model

    on_ranks(before, first)
    live = contents(*on_ranks(after, second))
    assert_same(live, contents(train(make(), range(10))), atol=1e-5)
    assert_same(contents(loaded(tmp_path / "export")), live)


def test_damage_that_one_rank_finds_changes_no_rank(tmp_path):
    on_ranks(2, lambda group: e.save(train(make(group), range(4), group), tmp_path))
    last = json.loads((tmp_path / "embedding.json").read_text())["parts"][0]["users"]["files"][-1]
    (tmp_path / last["name"]).write_bytes(b"")

    def attempt(group):
        with pytest.raises(ValueError, match="is damaged"):
            loaded(tmp_path, model := make(group))
        return model

    assert_same(contents(*on_ranks(2, attempt)), contents(make()))


def _killed_at(moment, action):
    """Whether a forked copy died at that call into C, of those that `_files` makes, before it could finish."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def count(frame, event, function):
            writes = event == "c_call" and function.__name__ in ("write", "fsync", "replace", "unlink", "open")
            if writes and next(calls) == moment:
                os._exit(9)

        try:
            sys.setprofile(count)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.parametrize("incremental", mostly_exhaustive([False, True], "True"))
def test_a_writer_that_is_killed_leaves_a_whole_export(tmp_path, incremental):
    e.export(model := train(make(), range(4)), tmp_path)
    old = contents(model)
    new = contents(train(model, range(4, 6)))
    for moment in itertools.count():
        _killed_at(moment // 2, lambda: e.export(model, tmp_path, incremental=incremental))  # once amid strays
        found = contents(loaded(tmp_path))
        if not torch.equal(found[0], old[0]):
            break
        assert_same(found, old)
    assert moment > 8
    assert_same(found, new)
    e.export(model, tmp_path)
    manifest = (tmp_path / "embedding.json").read_text()
    assert {file.name for file in tmp_path.iterdir()} == {
        "embedding.json",
        *re.findall(r"embedding-\w+\.\w+", manifest),
    }


def _edit_a_file(folder, **changes):
    """With checksums that fit, as another program might write it."""
    manifest = _files.read_manifest(folder)
    entry = manifest["parts"][0]["users"]["files"][0]
    tensors = load_file(file := folder / entry["name"])
    save_file({name: np.ascontiguousarray(changes.get(name, np.copy)(x)) for name, x in tensors.items()}, file)
    entry["sha256"] = hashlib.sha256(file.read_bytes()).hexdigest()
    _files.commit(folder, manifest)


def _edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def _data(folder):
    return max(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: _edit(_data(f), lambda data: data[:-1] + bytes([data[-1] ^ 1])), "checksum"),
        (lambda f: _edit(_data(f), lambda data: data[:50]), "is damaged"),
        (lambda f: _data(f).unlink(), "No such file"),
        (lambda f: (f / "embedding.json").unlink(), "there is no"),
        (lambda f: _edit(f / "embedding.json", lambda text: text[:99]), "is damaged"),
        (lambda f: _edit(f / "embedding.json", lambda text: text.replace(b'"step": 5', b'"step": 6')), "checksum"),
        (
            lambda f: _edit(f / "embedding.json", lambda text: text.replace(b'"version": 1', b'"version": 2')),
            "version 2",
        ),
        (lambda f: _edit_a_file(f, keys=lambda keys: keys.astype(np.int32)), "keys as I32"),
        (lambda f: _edit_a_file(f, rows=lambda rows: rows[:, :2]), "rows in the shape"),
        (lambda f: _edit_a_file(f, keys=np.zeros_like), "a key twice"),
        (lambda f: e.save(make(dim=4), f), "dim 4, but here it has 3"),
        (lambda f: e.save(make(optimizer=e.FTRL()), f), "optimiser state ftrl"),
        (lambda f: e.save(make()["users"], f), "holds the tables"),
    ],
)
def test_a_bad_folder_leaves_the_tables_unchanged(tmp_path, damage, message):
    e.save(train(make(), range(5)), tmp_path)
    damage(tmp_path)
    model = train(make(), range(20, 24))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        e.load(model, tmp_path, clear=True)
    assert_same(contents(train(model, [24])), contents(train(make(), range(20, 25))))


def test_a_manifest_that_a_windows_editor_saved(tmp_path):
    e.export(model := train(make(), range(3)), tmp_path)
    _edit(tmp_path / "embedding.json", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert_same(contents(loaded(tmp_path)), contents(model))


def test_writing_refuses_to_lose_anything(tmp_path):
    e.save(model := train(make(), range(3)), tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="holds a checkpoint"):
        e.export(model, tmp_path / "checkpoint")
    for name in ("first", "second"):
        e.export(model, tmp_path / name)
    with pytest.raises(ValueError, match="holds an export, which a checkpoint"):
        e.save(model, tmp_path / "first")
    with pytest.raises(ValueError, match="export it in full"):
        e.export(model, tmp_path / "first", incremental=True)
    with pytest.raises(ValueError, match="holds no HashEmbedding"):
        e.save(nn.Linear(1, 1), tmp_path)


def test_version_1_opens():
    """Two ranks wrote these after 4 steps and, for the increment and the checkpoint, after 8."""
    expected = contents(train(make(), range(8)))
    for kind in ("checkpoint", "export"):
        assert_same(contents(loaded(HERE / "version1" / kind)), expected, atol=1e-5)
    resumed = on_ranks(
        2, lambda group: train(loaded(HERE / "version1" / "checkpoint", make(group)), range(8, 11), group)
    )
    assert_same(contents(*resumed), contents(train(make(), range(11))), atol=1e-5)
    assert _shards.owners(np.arange(-3, 4), 5).tolist() == [0, 3, 1, 0, 3, 1, 4]
