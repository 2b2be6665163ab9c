"""Has a step run by the workers of all ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from ..cache import Step, StepImages
from ..models import Decoder, MTPHead
from .messages import ComputeLogits, ExecuteModel, Message
from .ranks import Ranks
from .worker import Worker


def _message_for(step: Step, copies: Sequence[tuple[int, int]]) -> ExecuteModel:
    longest = max(entry.stop for entry in step.entries)
    message = ExecuteModel(**step.descriptor._asdict(), longest=longest, state_copies=len(copies))
    if not step.images:
        return message
    depth, slots, _ = step.images.embeddings.shape
    return message._replace(image_depth=depth, image_slots=slots, image_spans=len(step.images.span_stops))


class Executor:
    """Runs everything on the one worker of this process."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def execute_model(self, step: Step, copies: Sequence[tuple[int, int]]) -> torch.Tensor:
        """Leaves the sampled rows' logits with the worker, and returns the hidden states of the `hidden_rows`."""
        self.worker.write(step)
        return self.worker.execute(step.descriptor, max(entry.stop for entry in step.entries), copies, step.images)

    def compute_logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return self.worker.model.logits(hidden, out)


class MultiRankExecutor(Executor):
    """On rank 0, each call first sends a message to the same executor of the other ranks, which `obey` it."""

    def __init__(self, worker: Worker, ranks: Ranks) -> None:
        super().__init__(worker)
        self._ranks = ranks
        self._number = ranks.enrol(self.obey)
        ranks.coordinator.graph_holders.append(worker.replayer.forget)

    def execute_model(self, step: Step, copies: Sequence[tuple[int, int]]) -> torch.Tensor:
        self.worker.write(step)
        return self._execute(_message_for(step, copies), np.array(copies, np.int32).reshape(-1, 2), step.images)

    def compute_logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        with self._ranks.carrying_out(self._number, ComputeLogits(*hidden.shape)):
            self._ranks.communicator.broadcast(hidden := hidden.contiguous())
            return super().compute_logits(hidden, out)

    def obey(self, message: Message) -> None:
        match message:
            case ExecuteModel():
                self._execute(message, np.empty((message.state_copies, 2), np.int32), self._blank_images(message))
            case ComputeLogits(rows=rows, hidden_size=hidden_size):
                logits = self.worker.logits
                self.compute_logits(logits.new_empty(rows, hidden_size), logits.new_empty(rows, logits.shape[1]))

    def _blank_images(self, message: ExecuteModel) -> StepImages | None:
        """Only rank 0 has a vision tower, and the others get its rows."""
        if not message.image_depth:
            return None
        model = self.worker.model
        assert isinstance(model, Decoder)
        return StepImages.blank(
            tokens=message.tokens,
            slots=message.image_slots,
            spans=message.image_spans,
            depth=message.image_depth,
            hidden_size=model.hidden_size,
        )

    def _execute(self, message: ExecuteModel, copies: np.ndarray, images: StepImages | None) -> torch.Tensor:
        worker = self.worker
        with self._ranks.carrying_out(self._number, message):
            inputs = worker.inputs(message.descriptor, message.longest)
            self._ranks.broadcast_arrays([copies, *inputs, *(tensor.numpy() for tensor in images or ())])
            if isinstance(worker.model, MTPHead):
                self._ranks.communicator.broadcast(worker.model.inputs[: message.tokens])
            return worker.execute(message.descriptor, message.longest, copies.tolist(), images)
