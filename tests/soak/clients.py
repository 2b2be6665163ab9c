"""What the soak test's clients do, and what each must find."""

import collections
import contextlib
import http.client
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..engine.adapters import write_adapter
from ..engine.encoders import write_body, write_embedder
from ..engine.tiny import write_model
from ..images.families import FAMILIES
from ..server.process import CHAT, COMPLETIONS, serving, wait_until
from . import traffic

_VARYING = re.compile(r'[0-9a-f]{24}|"(created(_at)?|\w+_duration|(cached|input|cache_read_input)_tokens)":[^,}]+')
_CLIENTS = 16
_KINDS = {
    "ordinary": 680,
    "hang up": 140,
    "refused": 140,
    "foreign page": 20,
    "never read": 4,
    "past a limit": 6,
    "costly to admit": 2,
    "costly, and hang up": 4,
    "heavy": 4,
}


@contextlib.contextmanager
def soaked_server(folder, cache_tokens):
    chat = write_model(folder / "chat", max_position_embeddings=traffic.CONTEXT)
    others = [write_embedder(folder / "embedder", "bert"), write_body(folder / "reranker", "bert", classifies=True)]
    others.append(FAMILIES["qwen3_vl"].save(folder / "seeing"))
    options = ["--cache-tokens", cache_tokens, "--lora", write_adapter(chat, folder / "tuned")]
    options += [word for model in (chat, *others) for word in ("--served-model-name", model.name)]
    with serving(chat, *options, *(word for other in others for word in ("-m", other))) as server:
        yield server


def essence(response):
    """Returns a reply without what may differ between runs: ids, times, cached tokens, and the order among choices."""
    assert response.status_code == 200, response.text
    text = _VARYING.sub("", response.text)
    assert not re.search('"error":[^n]', text), text
    assert text.rstrip().endswith(("data: [DONE]", "}"))
    return sorted(text.split("\n\n"), key=lambda event: re.findall(r'"choices":\[\{"index":(\d+)', event))


class Clients:
    def __init__(self, server, ordinary, heavy_scale):
        """This runs so many `ordinary` requests alone, to know their replies."""
        self.server = server
        self.counts = collections.Counter()
        self._heavy_scale = heavy_scale
        self._small_refused, self._large_refused = traffic.refused()
        self._costly = traffic.costly_to_admit()
        drawn = [traffic.draw_ordinary(random.Random(seed)) for seed in range(ordinary)]
        self._solo = [(path, body, essence(server.http.post(path, json=body))) for path, body in drawn]

    def run(self, seeds):
        """Makes a request for each seed, and returns when the server holds nothing any more."""
        kinds = [random.Random(seed).choices(list(_KINDS), list(_KINDS.values()))[0] for seed in seeds]
        kinds[: len(_KINDS)] = _KINDS
        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(self._act, kinds, seeds))
        self.counts.update(kinds)
        self.server.wait_until_idle()
        wait_until(lambda: len(self._descendants()) <= 1)  # the fork server stays

    def _act(self, kind, seed):
        rng = random.Random(f"{kind} {seed}")
        post = self.server.http.post
        match kind:
            case "ordinary":
                path, body, solo = rng.choice(self._solo)
                assert essence(post(path, json=body, headers={"Authorization": f"Bearer {seed % 3}"})) == solo, body
            case "hang up":
                path, body = traffic.draw_ordinary(rng)
                self._hang_up(path, json.dumps(body | {"max_tokens": 300}).encode(), rng.randrange(3))
            case "refused" | "past a limit":
                path, raw = rng.choice(self._small_refused if kind == "refused" else self._large_refused)
                assert post(path, content=raw).status_code == 400, raw[:200]
            case "foreign page":
                headers = rng.choice([{"Origin": "https://example.com"}, {"Host": "example.com"}])
                assert post(rng.choice([CHAT, *traffic.ROUTES]), json={}, headers=headers).status_code == 403
            case "never read":
                body = {"prompt": "a", "n": 8, "logprobs": 20, "max_tokens": 4000, "ignore_eos": True, "stream": True}
                self._hang_up(COMPLETIONS, json.dumps(body).encode(), 1, after=2 * self._heavy_scale)
            case "costly to admit":
                path, raw = rng.choice(self._costly)
                assert post(path, content=raw).status_code in (200, 400)
            case "costly, and hang up":
                self._hang_up(*rng.choice(self._costly), 1, after=rng.random() / 4)
            case "heavy":
                body = rng.choice(list(traffic.heavy_requests(rng, self._heavy_scale).values()))
                essence(post(COMPLETIONS, json=body, timeout=600))

    def _hang_up(self, path, raw, moment, after=0):
        """In the middle of the body, at its end, or at the first of the answer."""
        connection = http.client.HTTPConnection(self.server.url.removeprefix("http://"), timeout=120)
        with contextlib.closing(connection):
            connection.request("POST", path, raw if moment else raw[:10], {"Content-Length": len(raw)})
            if moment == 2:
                with connection.getresponse() as response:
                    assert (response.status, bool(response.read(1))) == (200, True)
            time.sleep(after)

    def _descendants(self, pid=None):
        found = []
        for listing in Path(f"/proc/{pid or self.server.process.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in listing.read_text().split():
                    is_alive = ") Z " not in Path(f"/proc/{child}/stat").read_text()
                    found += [child] * is_alive + self._descendants(child)
        return found

    def check_health(self):
        server = self.server
        assert server.metric("tokenmill_sequences_ended_total", reason="cancelled") > 0
        assert [server.metric("tokenmill_errors_total", status=status) for status in ("500", "503")] == [0, 0]
        assert server.metric("tokenmill_pages_used") == 0
        assert server.http.get("/health").status_code == 200
        others = [
            line for line in server.log.splitlines() if not re.match(r"(Loading|Compiling|Serving|\S+ POST) ", line)
        ]
        assert not others, others
