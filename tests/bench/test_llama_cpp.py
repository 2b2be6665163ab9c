"""`bench model` beside llama.cpp and its forks, whose programs are played by scripts."""

from pathlib import Path

import pytest

from tokenmill.bench.llama_cpp import LlamaCpp, Switches
from tokenmill.bench.model import Peers, measure
from tokenmill.bench.workloads import WORKLOADS
from tokenmill.engine.config import EngineConfig

from ..engine.tiny import write_model


def peer_in(folder, cases):
    """Writes a `llama-bench` whose speed is set by the branches of a shell's `case` over its arguments."""
    program = folder / "build" / "bin" / "llama-bench"
    program.parent.mkdir(parents=True)
    program.write_text(f"""#!/bin/sh\ncase "$*" in\n{cases}\nesac\necho "{{\\"avg_ts\\": $speed}}"\n""")
    program.chmod(0o755)
    (folder / "tiny-Q8_0.gguf").write_bytes(bytes(1000))
    return folder


FORK = """*--help*) echo --run-time-repack ;; *"-gp 16,64 -fa 0 -rtr 1"*) speed=40 ;; *) speed=5 ;;"""


def test_one_slow_run_does_not_hold_llama_cpp_to_its_slower_setting(tmp_path):
    seen = tmp_path / "seen"
    cases = f"""*--help*) ;; *"-fa 1"*) speed=15 ;; *) [ -e "{seen}" ] && speed=20 || speed=10; touch "{seen}" ;;"""
    peer = LlamaCpp(peer_in(tmp_path, cases), tmp_path / "tiny-Q8_0.gguf", 1, 1.0, Switches())
    assert [peer.speed(WORKLOADS["deep"]) for _ in range(3)] == [15, 20, 20]


def test_a_peer_leaves_nothing_behind_and_takes_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = peer_in(Path("peer"), '*) touch llama.log; [ -e "$2" ] && speed=7 ;;')
    assert LlamaCpp(folder, folder / "tiny-Q8_0.gguf", 1, 1.0, Switches()).speed(WORKLOADS["decode"]) == 7
    assert not list(tmp_path.rglob("llama.log"))


def test_a_setting_that_is_given_is_the_only_one_tried(tmp_path):
    folder = peer_in(tmp_path, FORK)
    for switches, speed in [(Switches(repack=True), 40), (Switches(flash_attention=True), 5)]:
        assert LlamaCpp(folder, folder / "tiny-Q8_0.gguf", 1, 1.0, switches).speed(WORKLOADS["decode"]) == speed


def test_each_cell_is_compared_with_its_best_peer(tmp_path):
    (model := tmp_path / "tiny").mkdir()
    peers = Peers(False, llama_cpp=[peer_in(tmp_path / "main", "*) speed=10 ;;"), peer_in(tmp_path / "fork", FORK)])
    report = measure(
        str(write_model(model)), EngineConfig(quant="q8_0", threads=1), ["prefill=40", "decode"], 1, peers, False
    )
    prefill, decode = report["results"][:3], report["results"][3:]
    assert [(row["engine"], row["tokens_per_second"]) for row in decode[1:]] == [
        ("llama.cpp", 10),
        ("ik_llama.cpp", 40),
    ]
    assert prefill[0]["best_peer_ratio"] == pytest.approx(prefill[0]["tokens_per_second"] / 10)
    assert decode[0]["best_peer_ratio"] == pytest.approx(decode[0]["tokens_per_second"] / 40)
    assert prefill[1]["int8_share"] == pytest.approx(2 * prefill[2]["int8_share"])
    assert decode[0]["int8_share"] is None


def test_another_type_of_cache_is_not_compared_with_peers(tmp_path):
    with pytest.raises(ValueError, match="--kv-cache is timed without peers"):
        measure(str(write_model(tmp_path)), EngineConfig(kv_cache="int8"), ["decode"], 1, Peers(True), False)
