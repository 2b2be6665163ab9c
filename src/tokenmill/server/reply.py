"""Sends one reply as a series of blocks of reasoning, text and calls, which each API words in its own way."""

import abc
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..chat import CallDelta, ChatRequest, End, ReasoningDelta, ReplyParser, TextDelta
from ..decoding import SamplingParams
from ..engine import Chunk, Completion
from ..engine.admission import Prompt
from ..engine.setup import Loaded
from .exchange import Exchange
from .schemas import Object
from .served_model import Lease


@dataclass(kw_only=True)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # this and the next are a call's
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # whether the output's limit came inside it

    @property
    def text(self) -> str:
        """The text, or a call's arguments as JSON."""
        return "".join(self.pieces)


class ReplyWriter(abc.ABC):
    """A writer reads one request, and words its reply. It tokenises, so it is made off the event loop.

    The methods that return events are called in order, also for a reply that is not streamed.
    """

    prompt: Prompt
    completion: Completion  # at the end

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason = ""  # as in `End`
        self._parser: ReplyParser | None = None

    def prepare_chat(self, request: ChatRequest, params: SamplingParams, loaded: Loaded) -> None:
        chat = request.prepare(loaded.chat, params, loaded.context)
        self.prompt = Prompt.from_chat(chat)
        self._parser = chat.new_parser()

    def begin(self) -> Iterable[Object]:
        return ()

    def opened(self, block: Block) -> Iterable[Object]:
        return ()

    @abc.abstractmethod
    def grew(self, block: Block, text: str) -> Iterable[Object]: ...

    @abc.abstractmethod
    def closed(self, block: Block) -> Iterable[Object]: ...

    @abc.abstractmethod
    def end(self) -> Iterable[Object]: ...

    @abc.abstractmethod
    def whole(self) -> Object:
        """Returns the answer that is not streamed."""

    def feed(self, text: str, completion: Completion | None) -> Iterator[Object]:
        """Yields the events that further text causes. The last text comes with the `completion`."""
        reason = completion.finish_reason if completion else None
        events = (
            self._parser.feed(text, reason) if self._parser else [TextDelta(text), *map(End, filter(None, [reason]))]
        )
        for event in events:
            match event:
                case ReasoningDelta():
                    yield from self._extend("reasoning", event.text)
                case TextDelta():
                    yield from self._extend("text", event.text)
                case CallDelta():
                    if event.name is not None:
                        yield from self._open(
                            Block(kind="call", index=len(self.blocks), name=event.name, call_id=event.id or "")
                        )
                    yield from self._extend("call", event.arguments)
                case End():
                    self.finish_reason = event.finish_reason
        if completion:
            self.completion = completion
            for block in self.blocks[-1:]:
                block.is_cut = reason == "length"
                yield from self.closed(block)
            yield from self.end()

    def _open(self, block: Block) -> Iterator[Object]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, kind: Literal["reasoning", "text", "call"], text: str) -> Iterator[Object]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(kind=kind, index=len(self.blocks)))
        self.blocks[-1].pieces.append(text)
        yield from self.grew(self.blocks[-1], text)


async def send_reply(exchange: Exchange, model: Lease, writer: ReplyWriter, *, stream: bool, salt: Hashable) -> None:
    """It sends nothing until the request has passed every check, so a refusal has its own status even in a stream."""

    def events(batch: list[Chunk]) -> Iterator[Object]:
        return (event for chunk in batch for event in writer.feed(chunk.text, chunk.completion))

    async with model.generate(exchange, [writer.prompt], salt) as generation:
        if stream:
            await exchange.start_stream()
            await exchange.send_events(writer.begin())
        async for batch in generation.batches():
            completion = batch[-1].completion if batch else None
            if stream:
                await exchange.send_events(events(batch), last=completion is not None)
    if not stream:
        assert completion is not None
        await exchange.compute(lambda: list(writer.feed(completion.text, completion)), waits=True)
        await exchange.send_json(writer.whole())
