"""The ways to name a model, and the commands that work on the Hugging Face cache."""

import json

import pytest

from tokenmill import LLM, SamplingParams, cli
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.names import HubName, choose_gguf, parse_name

from ..engine.adapters import write_adapter
from .mock_hub import NAME
from .test_hub import go_offline, server, weights_in

__all__ = ["server"]

FILES = [
    "M-Q4_K_M.gguf",
    "M-Q4_K_S.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-Q6_K.gguf",
    "M-UD-Q6_K.gguf",
    "M-UD-IQ1_S.gguf",
    "m.q8_0.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "mmproj-M-BF16.gguf",
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", HubName("gpt2")),
        ("a/b.c:Q4_K_M", HubName("a/b.c", tag="Q4_K_M")),
        ("hf.co/a/b:q8_0", HubName("a/b", tag="q8_0")),
        ("https://huggingface.co/a/b/", HubName("a/b")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", HubName("a/b", "refs/pr/1")),
        ("https://huggingface.co/a/b/resolve/main/x/y%20z.gguf?download=true", HubName("a/b", "main", "x/y z.gguf")),
        ("a/b/y.gguf", HubName("a/b", file="y.gguf")),
        *(
            (name, None)
            for name in ("a/y.gguf", "a/b/../y.gguf", "https://example.com/a/b", "hf.co/a/b/blob/main/x.json")
        ),
    ],
)
def test_names(name, expected):
    assert parse_name(name) == expected


def test_a_tag_picks_one_file():
    tags = {None: 0, "latest": 0, "q2_k": 2, "Q6_K": 4, "UD-Q6_K": 5, "IQ1_S": 6, "Q8_0": 7, "BF16": 8}
    assert {tag: FILES.index(choose_gguf("a/b", FILES, tag)) for tag in tags} == tags
    with pytest.raises(FileNotFoundError, match="no GGUF file in Q4; it has BF16, Q2_K, "):
        choose_gguf("a/b", FILES, "Q4")
    with pytest.raises(ValueError, match="several files in Q4_K_M"):
        choose_gguf("a/b", [*FILES, "Other-Q4_K_M.gguf"], None)


@pytest.fixture
def gguf_bytes(contents, tmp_path):
    contents.write(file := tmp_path / "m.gguf")
    return file.read_bytes()


def command(capsys, *arguments):
    capsys.readouterr()
    cli.app(list(arguments), standalone_mode=False)
    return capsys.readouterr().out


def test_pull_list_and_rm(server, folder, gguf_bytes, capsys, monkeypatch):
    def listed():
        return [model["name"] for model in json.loads(command(capsys, "list", "--json"))]

    for tag in ("Q4_K_M", "Q8_0", "F16"):
        (folder / f"m-{tag}.gguf").write_bytes(gguf_bytes)
    assert listed() == []
    command(capsys, "pull", f"{NAME}:q8_0", f"https://huggingface.co/{NAME}/blob/main/m-Q4_K_M.gguf", f"hf.co/{NAME}")
    assert weights_in(server) == ["m-Q8_0.gguf", "m-Q4_K_M.gguf", "model.safetensors"]
    assert listed() == [NAME, f"{NAME}:Q4_K_M", f"{NAME}:Q8_0"]
    go_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match="not in the cache"):
        command(capsys, "rm", f"{NAME}:Q8_0", "no/such")
    command(capsys, "rm", f"{NAME}:Q4_K_M")
    assert listed() == [NAME, f"{NAME}:Q8_0"]
    assert LLM(f"{NAME}:Q8_0").generate("a", SamplingParams(max_tokens=1))
    command(capsys, "rm", NAME)
    assert listed() == []


def test_a_repository_of_gguf_files_alone_needs_no_tag(server, folder, gguf_bytes):
    (folder / "model.safetensors").unlink()
    for tag in ("Q4_K_M", "Q8_0"):
        (folder / f"m-{tag}.gguf").write_bytes(gguf_bytes)
    assert Checkpoint(NAME).gguf_file.name == "m-Q4_K_M.gguf"


def test_a_revision_is_asked_for_and_found_offline(server, folder, monkeypatch):
    LLM(NAME, revision="v1")
    assert f"/api/models/{NAME}/revision/v1" in server.paths
    go_offline(monkeypatch)
    assert Checkpoint(f"https://huggingface.co/{NAME}/tree/v1").folder.name == server.commit
    for model, revision, error in [(NAME, None, OSError), (NAME, "../x", ValueError), (folder, "v1", ValueError)]:
        with pytest.raises(error):
            LLM(model, revision=revision)


def test_an_adapter_by_its_hub_name(server, tiny, tmp_path):
    server.folder = write_adapter(tiny, tmp_path / "adapter")
    LLM(tiny, lora={"mine": NAME})
    assert sorted(server.downloads) == ["adapter_config.json", "adapter_model.safetensors"]
