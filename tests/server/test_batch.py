"""`tokenmill batch`."""

import json
import subprocess
import sys

import pytest

from tokenmill.engine.config import EngineConfig
from tokenmill.server import offers_of
from tokenmill.server.batch import run_batch

from .process import CHAT, COMPLETIONS, HELLO, wait_until


def request(number, url=COMPLETIONS, **body):
    body = {"model": "gpt-4o", "prompt": "abc", "seed": number, "max_tokens": 5} | body
    return json.dumps({"custom_id": f"é{number}", "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def run(checkpoint, source, target, **options):
    [offer] = offers_of([str(checkpoint)], ["tiny"], EngineConfig(threads=1, **options))
    return run_batch(source, target, offer)


def results(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def choices(file):
    return [(one["custom_id"], one["response"]["body"].get("choices")) for one in results(file)]


def test_results_come_in_order_however_the_file_was_saved(checkpoint, tmp_path):
    lines = [request(0, max_tokens=40), request(1, CHAT, messages=HELLO), "", request(2, temperature=-1)]
    for number, (encoding, newline) in enumerate([("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]):
        (tmp_path / "in").write_bytes(newline.join(lines).encode(encoding))
        assert run(checkpoint, tmp_path / "in", tmp_path / f"out{number}") == (3, 1)
        assert choices(tmp_path / f"out{number}") == choices(tmp_path / "out0")
    assert [one["response"]["status_code"] for one in results(tmp_path / "out0")] == [200, 200, 400]
    assert not list(tmp_path.glob("*.journal"))
    with pytest.raises(FileExistsError):
        run(checkpoint, tmp_path / "in", tmp_path / "out0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 of"),
        ("[]", "must be an object"),
        (request(0), "'é0' is used twice"),
        (request(1, "/health"), "POST to one of"),
        (request(1, stream=True), "cannot stream"),
        ("[" * 10_000, "nested"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_refused_before_the_model_is_sought(tmp_path, line, message):
    (tmp_path / "in").write_text(f"{request(0)}\n{line}\n")
    with pytest.raises(ValueError, match=message):
        run("./no/such", tmp_path / "in", tmp_path / "out")
    assert [file.name for file in tmp_path.iterdir()] == ["in"]


def test_it_goes_on_after_a_kill_and_repeats_nothing(checkpoint, tmp_path):
    source, target, journal = (tmp_path / name for name in ("in", "out", "out.journal"))
    source.write_text("\n".join(request(number, max_tokens=300, ignore_eos=True) for number in range(40)))
    command = [
        sys.executable,
        "-m",
        "tokenmill",
        "batch",
        source,
        "-o",
        target,
        "-m",
        checkpoint,
        "--max-sequences",
        "1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") >= 2)
        process.kill()
    early = [json.loads(line[64:]) for line in journal.read_text().splitlines()[:2]]
    journal.write_bytes(journal.read_bytes() + b"0" * 64 + b'{"id": "cut sh')
    assert not target.exists()
    assert run(checkpoint, source, target) == run(checkpoint, source, tmp_path / "whole") == (40, 0)
    assert choices(target) == choices(tmp_path / "whole")
    assert all(one in results(target) for one in early)
