"""What an API's routes are given: the models, and the way from a POST request to its handler."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from starlette.responses import Response

from .. import limits
from .errors import invalid
from .exchange import Exchange, Exchanges
from .model_pool import ModelPool, Offer
from .schemas import Body
from .served_model import Lease
from .settings import Settings
from .waiting_room import WaitingRoom
from .wire import WireFormat

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Service:
    models: ModelPool
    exchanges: Exchanges

    @classmethod
    def start(cls, offers: Sequence[Offer], settings: Settings) -> Self:
        """Checks all the models, and loads the first."""
        models = ModelPool(offers, settings)
        room = WaitingRoom(settings.max_sequences, settings.max_queue)
        return cls(models, Exchanges(room, settings.max_body_bytes, models.metrics))

    def read(self, wire: WireFormat, kind: type[B], handle: Callable[[Exchange, B], Awaitable[None]]) -> Response:
        """Reads the body as JSON whatever its content type, since `curl -d` declares a form."""

        async def run(exchange: Exchange) -> None:
            raw = await exchange.read_body()
            await handle(exchange, await exchange.compute(lambda: kind.parse(raw)))

        return Exchange(self.exchanges, wire, run)

    def answer(
        self, wire: WireFormat, kind: type[B], handle: Callable[[Exchange, B, Lease], Awaitable[None]]
    ) -> Response:
        """Also loads the model that the body names, and keeps it loaded until `handle` has returned."""

        async def with_model(exchange: Exchange, body: B) -> None:
            choice = self.models.choose(body.model, kind.task)
            exchange.tally.model = choice.name
            async with self.models.lease(choice) as model:
                try:
                    await handle(exchange, body, model)
                except limits.PromptTooLong as error:
                    raise invalid(kind.prompt_field, str(error), "context_length_exceeded") from None

        return self.read(wire, kind, with_model)
