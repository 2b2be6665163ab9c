"""Figures for Prometheus."""

from collections.abc import Callable, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine import Completion
from ..engine.core import Status

_SECONDS = [round(factor * 10.0**power, 3) for power in range(-3, 3) for factor in (1, 2, 5)]


def _total(statuses: Sequence[Status]) -> Status:
    *counts, imbalances = zip(*statuses, strict=True)
    return Status._make([*map(sum, counts), max(imbalances)])


class _EngineStatus(Collector):
    """The engines' status is read at each scrape, so that steps pay nothing for it."""

    def __init__(self, statuses: Callable[[], list[Status]]) -> None:
        self.statuses = statuses
        self.retired = Status._make([*[0] * (len(Status._fields) - 1), 1.0])  # so that no counter falls

    def collect(self) -> list[Metric]:
        status = _total([self.retired, *self.statuses()])
        return [
            GaugeMetricFamily("tokenmill_sequences_running", "Sequences in the batch.", status.running),
            GaugeMetricFamily("tokenmill_sequences_waiting", "Sequences waiting to join it.", status.waiting),
            GaugeMetricFamily("tokenmill_pages_used", "Cache pages that sequences hold.", status.pages_used),
            GaugeMetricFamily("tokenmill_pages", "Pages in the cache.", status.pages_total),
            CounterMetricFamily("tokenmill_preemptions", "Sequences set aside for lack of pages.", status.preemptions),
            CounterMetricFamily("tokenmill_drafted_tokens", "Guesses that speculation tried.", status.drafted_tokens),
            CounterMetricFamily("tokenmill_accepted_tokens", "Guesses that were right.", status.accepted_tokens),
            CounterMetricFamily("tokenmill_expert_moves", "Experts copied by rebalancing.", status.expert_moves),
            GaugeMetricFamily("tokenmill_expert_imbalance", "Busiest rank over the mean.", status.expert_imbalance),
        ]


class Metrics:
    def __init__(self, statuses: Callable[[], list[Status]]) -> None:
        """`statuses` returns those of the engines that are loaded. The figures are their sums."""
        self._registry = registry = prometheus.CollectorRegistry()
        self._engines = _EngineStatus(statuses)
        registry.register(self._engines)
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"tokenmill_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"tokenmill_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.errors = counter("errors", "Requests that a route refused or failed.", "status")
        self.ended = counter("sequences_ended", "Sequences that are over.", "reason")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of finished sequences.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the cache.")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._per_token = histogram("time_per_output_token", "The mean for a sequence, after its first token.")
        self._duration = histogram("sequence_duration", "From a request's arrival to the end of a sequence.")

    def retire(self, status: Status) -> None:
        """Keeps the counts of an engine that is unloaded."""
        counts = status._replace(running=0, waiting=0, pages_used=0, pages_total=0)
        self._engines.retired = _total([self._engines.retired, counts])

    def finished(self, completion: Completion, since_arrival: float, since_first_token: float) -> None:
        self.ended.labels(completion.finish_reason).inc()
        self._duration.observe(since_arrival)
        if (later_tokens := len(completion.token_ids) - 1) > 0:
            self._per_token.observe(since_first_token / later_tokens)
        if completion.sample_index == 0:
            self._prompt_tokens.inc(len(completion.prompt_token_ids))
            self._cached_tokens.inc(completion.cached_tokens)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
