"""The models that the operator offers. Each is loaded at its first use, and unloaded when another needs its memory."""

import asyncio
import collections
import contextlib
import datetime
import gc
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..background import in_background
from ..decoding import Speculation
from ..engine import setup
from ..engine.card import ModelCard, describe
from ..engine.config import EngineConfig
from ..engine.core import Status
from ..engine.sizing import Sharing
from ..runtime.memory import release_freed
from .errors import ApiError, invalid
from .metrics import Metrics
from .served_model import Lease, ServedModel
from .settings import Settings

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Offer:
    name: str
    source: str
    config: EngineConfig
    card: ModelCard = field(init=False)
    since: datetime.datetime = field(default_factory=lambda: datetime.datetime.now(datetime.UTC))


def offers_of(sources: Sequence[str], names: Sequence[str], config: EngineConfig) -> list[Offer]:
    """The options that suit only one model, such as its adapters, belong to the first."""
    if len(names) != len(sources):
        raise ValueError(
            f"there are {len(sources)} models, so --served-model-name must be given as often, or not at all"
        )
    if len(sources) > 1 and config.ranks > 1:
        raise ValueError("a server with several models runs on one rank")
    common = replace(
        config,
        lora=None,
        chat_template=None,
        mmproj=None,
        revision=None,
        speculate=config.speculate and Speculation("auto"),
    )
    configs = [config, *[common] * (len(sources) - 1)]
    return [Offer(*parts) for parts in zip(names, sources, configs, strict=True)]


def _describe(offer: Offer) -> None:
    """For all models but the first, `max_context` is only an upper bound."""
    unbounded = replace(offer.config, max_context=None)
    offer.card = describe(offer.source, unbounded, progress=True)
    if offer.card.context and offer.card.context <= (offer.config.max_context or offer.card.context):
        offer.config = unbounded
    else:
        offer.card = replace(offer.card, context=offer.config.max_context)


class Choice(NamedTuple):
    """What a name in a request stands for."""

    name: str
    offer: Offer
    lora: str | None = None


class _Slot:
    """A model from the start of its load to the end of its last request."""

    def __init__(self) -> None:
        self.model: ServedModel | None = None
        self.failure: ApiError | None = None
        self.ready = asyncio.Event()
        self.users = 0
        self.unused = asyncio.Event()
        self.unused.set()


def _choices(offers: Sequence[Offer]) -> dict[str, Choice]:
    listed = [Choice(offer.name, offer) for offer in offers]
    listed += [Choice(name, offer, name) for offer in offers for name in offer.config.lora or ()]
    [(name, count)] = collections.Counter(choice.name for choice in listed).most_common(1)
    if count > 1:
        raise ValueError(f"two of the models and adapters are named {name}")
    return {choice.name: choice for choice in listed}


class ModelPool:
    """Once it has been made, its methods are for the event loop."""

    def __init__(self, offers: Sequence[Offer], settings: Settings) -> None:
        """Checks all the models, and loads the first."""
        self.choices = _choices(offers)
        self.metrics = Metrics(self._statuses)
        self._settings = settings
        self._is_shared = len(offers) > 1
        self._slots: collections.OrderedDict[Offer, _Slot] = collections.OrderedDict()  # the oldest use first
        self._draining: list[ServedModel] = []
        self._loading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        for offer in offers[1:]:
            _describe(offer)
        first = self._slots[offers[0]] = _Slot()
        first.model = self._start(offers[0], 0)
        first.ready.set()

    @property
    def loaded(self) -> dict[Offer, ServedModel]:
        return {offer: slot.model for offer, slot in self._slots.items() if slot.model}

    @property
    def _running(self) -> list[ServedModel]:
        return [*self.loaded.values(), *self._draining]

    def _statuses(self) -> list[Status]:
        return [model.loaded.engine.status() for model in self._running]

    def check_health(self) -> None:
        for model in self._running:
            model.check_health()

    def stop(self) -> None:
        for model in self._running:
            model.stop()

    def named(self, name: str) -> Choice:
        """Ollama's clients may add a tag to a name."""
        if choice := self.choices.get(name) or self.choices.get(name.removesuffix(":latest")):
            return choice
        message = f"the model {name!r} does not exist; this server has {', '.join(map(repr, self.choices))}"
        raise ApiError(404, message, param="model", code="model_not_found")

    def choose(self, name: str, task: str | None) -> Choice:
        """Returns the model that a request names or, if it names none, the first that does its `task`."""
        listed = list(self.choices.values())
        if name and not (self._settings.any_model_name and len(listed) == 1):
            choice = self.named(name)
        else:
            choice = next((one for one in listed if task in (None, one.offer.card.task)), listed[0])
        try:
            choice.offer.card.check_task(task or choice.offer.card.task)
        except ValueError as error:
            raise invalid("model", str(error)) from None
        return choice

    @contextlib.asynccontextmanager
    async def lease(self, choice: Choice) -> AsyncIterator[Lease]:
        """Waits for the model, which stays loaded until the block's end. A load goes on if its client hangs up."""
        if (slot := self._slots.get(choice.offer)) is None:
            slot = self._slots[choice.offer] = _Slot()
            self._tasks.add(task := asyncio.create_task(self._load(choice.offer, slot)))
            task.add_done_callback(self._tasks.discard)
        self._slots.move_to_end(choice.offer)
        slot.users += 1
        slot.unused.clear()
        try:
            await slot.ready.wait()
            if slot.model is None:
                raise slot.failure or AssertionError
            slot.model.check_health()
            yield Lease(slot.model, choice.name, choice.lora)
        finally:
            slot.users -= 1
            if not slot.users:
                slot.unused.set()

    def _start(self, offer: Offer, reserved_bytes: int) -> ServedModel:
        sharing = Sharing(reserved_bytes) if self._is_shared else None
        loaded = setup.start(offer.source, offer.config, progress=True, sharing=sharing)
        loaded.engine.compile_all()
        offer.card = loaded.card
        return ServedModel(loaded, self.metrics, self._settings.stuck_seconds)

    async def _load(self, offer: Offer, slot: _Slot) -> None:
        """Loads go one at a time, in order of arrival."""
        try:
            async with self._loading:
                while slot.model is None:
                    slot.model = await self._start_or_make_room(offer)
        except Exception as error:
            _log.error(
                "%s could not be loaded: %s", offer.name, error
            )  # which may show paths, so clients do not get it
            del self._slots[offer]
            slot.failure = ApiError(
                503, f"{offer.name} could not be loaded; the server's log says why", code="load_failed"
            )
        slot.ready.set()

    async def _start_or_make_room(self, offer: Offer) -> ServedModel | None:
        others = len(self.loaded)
        if others < (self._settings.max_models or others + 1):
            reserved = sum(model.loaded.cache_bytes for model in self.loaded.values())
            try:
                return await asyncio.wrap_future(in_background(lambda: self._start(offer, reserved)))
            except MemoryError:
                if not others:
                    raise
        await self._unload(min(self.loaded, key=lambda other: self._slots[other].users > 0))
        # What the start has frozen is not collected otherwise.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        release_freed()
        return None

    async def _unload(self, offer: Offer) -> None:
        """Lets the model's requests end. New ones wait for its next load, so a busy model cannot keep others out."""
        slot = self._slots.pop(offer)
        assert slot.model is not None
        self._draining.append(slot.model)
        await slot.unused.wait()
        await asyncio.to_thread(slot.model.stop)
        self.metrics.retire(self._draining.pop().loaded.engine.status())
        slot.model = None
        _log.info("Unloaded %s", offer.name)
