"""`make soak`: over 10,000 seeded requests against a server on loopback. Its waits need an otherwise idle machine."""

import collections
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..server.process import COMPLETIONS
from . import traffic
from .clients import Clients, essence, soaked_server

ROUNDS, REQUESTS_A_ROUND = 8, 1300
MOST_GROWTH = 32 << 20  # from the first half's resident memory to the second's
LONGEST_WAIT = 0.1  # of the heavy request's time
MOMENTS = (0.1, 0.4, 0.7)  # at which a small request is sent, as shares of that time


def timed(server, raw):
    """Returns the seconds to the reply's last byte, and the reply."""
    began = time.perf_counter()
    response = server.http.post(COMPLETIONS, content=raw, timeout=600)
    return time.perf_counter() - began, response


def waits_beside(server, name, rng):
    """Returns the time of a heavy request alone, and the times of small requests beside another of its kind."""
    alone, again = (json.dumps(traffic.heavy_requests(rng)[name]).encode() for _ in range(2))
    small = json.dumps(traffic.SMALL).encode()
    expected = essence(timed(server, small)[1])
    seconds, response = timed(server, alone)
    assert response.status_code == 200, response.text
    waits = []
    with ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()
        heavy = pool.submit(timed, server, again)
        for moment in MOMENTS:
            time.sleep(max(began + moment * seconds - time.perf_counter(), 0))
            wait, response = timed(server, small)
            assert essence(response) == expected
            waits.append(wait)
        assert heavy.result()[1].status_code == 200
    return seconds, waits


def main():
    rng = random.Random(0)
    resident = []
    timings = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, soaked_server(Path(folder), traffic.CONTEXT) as server:
        clients = Clients(server, ordinary=300, heavy_scale=1)
        for number in range(ROUNDS):
            clients.run(range(number * REQUESTS_A_ROUND, (number + 1) * REQUESTS_A_ROUND))
            for name in traffic.heavy_requests(rng) if number % 2 == 0 else ():
                timings[name].append(waits_beside(server, name, rng))
            resident.append(server.metric("process_resident_memory_bytes"))
            print(f"{clients.counts.total():6} requests, {resident[-1] / 1e6:.0f} MB resident", flush=True)
        clients.check_health()
        print(", ".join(f"{count} {kind}" for kind, count in clients.counts.most_common()))
        print(f"{server.metric('tokenmill_preemptions_total'):.0f} preemptions, no 5xx, no page held")

    faults = []
    if max(resident[ROUNDS // 2 :]) - max(resident[: ROUNDS // 2]) > MOST_GROWTH:
        faults.append("memory grows")
    print(f"\n{'A small request beside':36}{'its time':>10}{'median wait':>13}{'longest':>10}{'share':>8}")
    for name, runs in timings.items():
        seconds = statistics.median(seconds for seconds, _ in runs)
        waits = [wait for _, own in runs for wait in own]
        share = max(waits) / seconds
        print(
            f"{name:36}{seconds:8.2f} s{1e3 * statistics.median(waits):10.0f} ms{1e3 * max(waits):7.0f} ms{share:8.1%}"
        )
        faults += [f"a small request waits too long beside {name}"] * (share >= LONGEST_WAIT)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
