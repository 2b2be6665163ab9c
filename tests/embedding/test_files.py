"""Checkpoints, exports and ranks."""

import copy
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load, save
from torch import nn

from tokenmill import embedding as e
from tokenmill.embedding import _contents, _files, _shards

from ..parallel.threads import on_ranks
from ..tiers import mostly_exhaustive
from . import twins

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
    assert_same(contents(train(loaded(tmp_path, train(make(), range(30, 50))), range(7, 14))), expected)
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
    table = loaded(tmp_path, run(e.HashEmbedding(1, e.SGD(), steps_to_live=2), 1, own_steps), clear=False)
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


def _edit_facts(folder, change):
    manifest = _files.read_manifest(folder)
    change(manifest["parts"][0]["users"])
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
            lambda f: _edit(f / "embedding.json", lambda text: text.replace(b'"version": 2', b'"version": 3')),
            "version 3",
        ),
        (lambda f: _edit_a_file(f, keys=lambda keys: keys.astype(np.int32)), "keys as I32"),
        (lambda f: _edit_a_file(f, rows=lambda rows: rows[:, :2]), "rows in the shape"),
        (lambda f: _edit_a_file(f, keys=np.zeros_like), "a key twice"),
        (lambda f: (f / "embedding.json").write_text("[" * 100_000), "is damaged"),
        (lambda f: _edit_facts(f, lambda facts: facts.pop("last_export")), "malformed at .*last_export"),
        (lambda f: _edit_facts(f, lambda facts: facts.update(last_export=7)), "malformed at .*last_export"),
        (lambda f: _edit_facts(f, lambda facts: facts.update(step=-1)), "malformed at .*step"),
        (lambda f: _edit_facts(f, lambda facts: facts["lookup"].update(padding_key=2**63)), "malformed at .*padding"),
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


def test_version_1_reads_unseen_keys_as_it_did(tmp_path):
    unseen = torch.tensor([5])
    table = loaded(HERE / "version1" / "export", e.HashEmbedding(3), prefix="users")
    e.export(table, tmp_path)
    for one in (table, loaded(tmp_path, e.HashEmbedding(3))):
        assert one(unseen).tolist() == [[1, 1, 1]]
    told = loaded(HERE / "version1" / "export", e.HashEmbedding(3, missing_value=0), prefix="users")
    assert told(unseen).tolist() == [[0, 0, 0]]


def test_a_version_1_export_takes_increments(tmp_path):
    shutil.copytree(HERE / "version1" / "export", tmp_path, dirs_exist_ok=True)
    e.export(model := train(loaded(tmp_path), [8]), tmp_path, incremental=True)
    assert_same(contents(loaded(tmp_path)), contents(model))


def _version_2_model():
    model = twins.ours(filled=False, admission=e.Admission(2, default_key=-5), padding_key=0)
    model.head.requires_grad_(False)
    return model, torch.optim.AdamW(model.parameters(), 0.05)


def test_version_2_opens():
    """These were written after 4 steps."""
    live, optimizer = _version_2_model()
    twins.train(live, optimizer, range(4))
    served = loaded(HERE / "version2" / "export", twins.ours(filled=False))
    twins.assert_alike(served, live)
    assert_same(served.table.bags(twins.KEYS[None]), live.table.eval().bags(twins.KEYS[None]), atol=1e-5)
    resumed, new_optimizer = _version_2_model()
    twins.train(loaded(HERE / "version2" / "checkpoint", resumed), new_optimizer, range(4, 7))
    twins.assert_alike(resumed, twins.train(live.train(), optimizer, range(4, 7)))


@pytest.mark.parametrize(
    "options",
    [
        {"admission": e.Admission(2, default_value=-3), "padding_key": -1},
        {"admission": e.Admission(2, default_key=99), "completion_key": -1},
        {"missing_value": np.float32(0.5), "padding_key": np.int64(-1)},
    ],
)
@pytest.mark.parametrize("way", ["export", "checkpoint", "state_dict"])
def test_stored_tables_carry_what_lookups_need(tmp_path, options, way):
    live, served = e.HashEmbedding(2, e.Adam(0.1), **options), e.HashEmbedding(2)
    live.bags(torch.tensor([[1, 1, -1], [2, -1, 99]])).sum().backward()
    if way == "state_dict":
        served.load_state_dict(load(save(live.state_dict())))
    else:
        (e.export if way == "export" else e.save)(live, tmp_path)
        e.load(served, tmp_path)
    keys = torch.tensor([[1, 2, -1], [7, -1, -1]])
    assert_same((served(keys), served.bags(keys)), (live.eval()(keys), live.bags(keys)))
    assert served._store.slots == 0


def test_a_checkpoint_rolls_back_keys_and_a_torch_optimisers_state(tmp_path):
    model = twins.ours(filled=False)
    optimizer = torch.optim.Adam(model.table.parameters(), 0.05)
    e.save(twins.train(model, optimizer, range(2)), tmp_path)
    expected = twins.train(model, optimizer, [2]).table.items()
    twins.train(model, optimizer, range(10, 20))
    assert_same(twins.train(loaded(tmp_path, model), optimizer, [2]).table.items(), expected)


def test_a_state_dict_resumes_with_the_same_bits_and_goes_on_exporting(tmp_path):
    e.export(first := train(make(), range(4)), tmp_path)
    second = train(make(), range(30, 40))
    second.load_state_dict(train(first, range(4, 9)).state_dict())
    assert_same(second.state_dict(), first.state_dict())
    for model in (second, copy.deepcopy(first)):
        assert_same(contents(train(model, range(9, 14))), contents(train(make(), range(14))))
    e.export(second, tmp_path, incremental=True)
    assert_same(contents(loaded(tmp_path)), contents(second))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": torch.Tensor.float}, "keys must be int64"),
        ({"keys": torch.zeros_like}, "a key twice"),
        ({"rows": lambda rows: rows[:, :2]}, "rows must have"),
        ({"facts": lambda facts: facts[:9]}, "While loading"),
        ({"notes": None}, "lacks"),
    ],
)
def test_a_bad_state_dict_leaves_the_table_unchanged(changes, message):
    state = train(make(), range(5))["users"].state_dict()
    state = {name: changes.get(name, torch.clone)(x) for name, x in state.items() if changes.get(name, True)}
    table = train(make(), range(20, 24))["users"]
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(state, strict=False)
    assert_same(table.state_dict(), train(make(), range(20, 24))["users"].state_dict())


def test_a_state_dict_without_rows_does_not_match():
    with pytest.raises(RuntimeError, match=r"Missing key.*table\.rows"):
        twins.ours().load_state_dict(twins.ours(persistent=False).state_dict())


def test_a_model_built_on_the_meta_device_loads():
    with torch.device("meta"):
        model = twins.ours(filled=False)
    model.load_state_dict(twins.ours().state_dict(), assign=True)
    twin = twins.theirs()
    twins.assert_alike(*(twins.train(one, torch.optim.Adam(one.parameters(), 0.05)) for one in (model, twin)))


@pytest.mark.parametrize("way", ["each rank's state_dict", "save, and rank 0's state_dict", "save, not persistent"])
def test_ranks_resume_with_a_torch_optimiser(tmp_path, way):
    def build(group):
        model = twins.ours(filled=False, group=group, persistent=way != "save, not persistent")
        return model, torch.optim.Adam(model.parameters(), 0.05)

    def first(group):
        model, optimizer = build(group)
        e.save(twins.train(model, optimizer, range(3)), tmp_path)
        states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        return states, twins.train(model, optimizer, range(3, 6)).results()

    def second(group):
        model, optimizer = build(group)
        states, _ = saved[group.rank() if way == "each rank's state_dict" else 0]
        model.load_state_dict(states[0])
        if way != "each rank's state_dict":
            e.load(model, tmp_path)
        optimizer.load_state_dict(copy.deepcopy(states[1]))
        return twins.train(model, optimizer, range(3, 6)).results()

    saved = on_ranks(2, first)
    assert_same(on_ranks(2, second)[1], saved[1][1])


def test_one_ranks_state_dict_is_not_taken_for_the_whole_table(tmp_path):
    def first(group):
        e.export(model := train(make(group), range(4), group), tmp_path)
        return model.state_dict()

    (served := make(optimizer=None)).load_state_dict(on_ranks(2, first)[0])
    with pytest.raises(RuntimeError, match="rank 0 of 2"):
        served["users"](torch.tensor([0]))
    assert_same(contents(loaded(tmp_path, served)), contents(train(make(), range(4))), atol=1e-5)


def test_some_of_a_folders_tables_load(tmp_path):
    e.save(model := train(make(), range(4)), tmp_path)
    some = loaded(tmp_path, nn.ModuleDict({"users": make()["users"]}))
    one = loaded(tmp_path, make()["users"], prefix="users")
    assert_same([some["users"].items(), one.items()], [model["users"].items()] * 2)
    with pytest.raises(ValueError, match="holds the tables"):
        loaded(tmp_path, one, prefix="items")


def test_wrappers_are_no_part_of_a_tables_name(tmp_path):
    def wrapped(group):
        inner = nn.parallel.DistributedDataParallel(torch.compile(twins.ours()), process_group=group)
        e.save(torch.compile(nn.ModuleDict({"module": inner})), tmp_path)
        return nn.ModuleDict({"module": inner})

    [model] = on_ranks(1, wrapped)
    plain = loaded(tmp_path, nn.ModuleDict({"module": twins.ours(filled=False)}))
    twins.assert_alike(plain["module"], twins.ours())
    manifest = _files.read_manifest(tmp_path)  # version 1 kept them in the name
    _files.commit(
        tmp_path, manifest | {"parts": [{"module.module._orig_mod.table": manifest["parts"][0]["module.table"]}]}
    )
    loaded(tmp_path, model)


@pytest.mark.parametrize("moment", ["read_manifest", "safe_open", "read_tensors"])
def test_a_reader_gets_one_whole_export_while_a_writer_replaces_it(tmp_path, monkeypatch, moment):
    e.export(old := train(make(), range(3)), tmp_path)
    new, step = train(make(), range(6)), getattr(_files, moment)

    def overtaken(*arguments):
        result = step(*arguments)
        monkeypatch.setattr(_files, moment, step)
        e.export(new, tmp_path)
        return result

    monkeypatch.setattr(_files, moment, overtaken)
    assert_same(contents(loaded(tmp_path, clear=True)), contents(old if moment == "read_tensors" else new))
