"""The soak test's short form, on a cache small enough to preempt. `make soak` also judges memory and waits."""

from .clients import Clients, soaked_server


def test_soak(tmp_path):
    with soaked_server(tmp_path, cache_tokens=1024) as server:
        clients = Clients(server, ordinary=40, heavy_scale=0.02)
        clients.run(range(500))
        clients.check_health()
        assert server.metric("tokenmill_preemptions_total") > 0
