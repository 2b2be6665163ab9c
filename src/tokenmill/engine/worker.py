"""The part of running a model that every rank does: it owns the caches and a step's buffers, and computes."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import ops
from ..cache import (
    INPUTS,
    BatchDescriptor,
    CacheSpec,
    ForwardBatch,
    ForwardMode,
    KVCacheConfig,
    StateSlots,
    Step,
    StepImages,
    pages_for,
    write_ragged,
)
from ..models import Decoder, Model
from ..runtime.buffers import StaticBuffer
from ..runtime.devices import rehearsing, setting
from ..runtime.memory import large_zeros
from ..runtime.replay import Replayer
from .rehearsal import rehearsal_images, rehearsal_steps

_FEW_TOKENS = 64  # steps up to this size recur even if they are not all decoding


class Worker:
    """Its input buffers never move, so one recording, or one CUDA graph, serves every step with the same sizes."""

    def __init__(
        self,
        model: Model,
        specs: Sequence[CacheSpec],
        config: KVCacheConfig,
        *,
        max_sampled: int,
        device: torch.device,
        can_record: bool,
    ) -> None:
        """`max_sampled` is the most rows of logits in a step, which is 0 for a model without a head."""
        self.model = model
        self.config = config
        self.caches = config.allocate(specs, device, journal_rows=max_sampled)
        states = (cache for cache in self.caches if isinstance(cache, StateSlots))
        self._recurrent = [part for state in states for part in (state.conv_state, state.ssm_state) if part.numel()]
        largest = BatchDescriptor(
            tokens=config.step_tokens,
            sequences=config.max_sequences,
            sampled=max_sampled,
            outputs=max_sampled + config.step_tokens,
            mode=ForwardMode.VERIFY,
        )
        shapes = self._shapes(largest, config.context)
        self._buffers = {name: StaticBuffer(shapes[name], INPUTS[name].dtype, device) for name in INPUTS}
        self._fills = [(self._buffers[name].array, declared.fill) for name, declared in INPUTS.items()]
        self._is_on_host = all(buffer.tensor is buffer.host for buffer in self._buffers.values())
        self.logits = large_zeros((max_sampled, model.vocab_size), torch.float32, device)
        self.replayer: Replayer[BatchDescriptor, torch.Tensor] = Replayer(device)
        self._accepting: Replayer[BatchDescriptor, torch.Tensor] = Replayer(device)  # apart, so that it evicts no step
        self._records = model.recordable and can_record

    def _shapes(self, descriptor: BatchDescriptor, longest: int) -> dict[str, list[int]]:
        config = self.config
        axes = descriptor.axes(
            groups=len(config.groups), pages=pages_for(longest), recent_pages=config.recent_pages_each
        )
        return {name: [axes[axis] for axis in declared.axes] for name, declared in INPUTS.items()}

    def write(self, step: Step) -> None:
        """Fills the host's side of the buffers."""
        for array, fill in self._fills:
            write_ragged(array, fill(step))

    def inputs(self, descriptor: BatchDescriptor, longest: int) -> list[np.ndarray]:
        """Returns views of what a step uses of the host's buffers."""
        return [self._buffers[name].corner(*shape) for name, shape in self._shapes(descriptor, longest).items()]

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready, before any page is in use. Returns the launches of a step that decodes one token."""
        if not self._records:
            return collections.Counter()
        descriptor = BatchDescriptor(tokens=1, sequences=1, sampled=min(len(self.logits), 1), outputs=1)
        return self.replayer.prepare(self.forward, descriptor).kernels

    def rehearse(self, image_depth: int) -> None:
        """Compiles every GPU kernel that a step can need, before any page is in use."""
        steps = rehearsal_steps(self.config, len(self.logits), bool(self._recurrent)) if self._records else ()
        hidden_size = self.model.hidden_size if isinstance(self.model, Decoder) else 0
        with setting(rehearsing, True):
            for step in steps:
                self.write(step)
                self._send(step.descriptor, step.entries[0].stop)
                for images in rehearsal_images(step, image_depth, hidden_size):
                    self._run_once(step.descriptor, images)

    def _run_once(self, descriptor: BatchDescriptor, images: StepImages | None) -> torch.Tensor:
        step = functools.partial(self.forward, images=images and images.to(self.logits.device))
        return self.replayer.run_once(step, descriptor)

    def _send(self, descriptor: BatchDescriptor, longest: int) -> None:
        """Brings the buffers to the device, and the model's tables up to the `longest` sequence."""
        if not self._is_on_host:
            for name, shape in self._shapes(descriptor, longest).items():
                self._buffers[name].send(*shape)
        self.model.prepare(longest)

    def forward(self, descriptor: BatchDescriptor, images: StepImages | None = None) -> torch.Tensor:
        """Runs the model on the buffers. A recording must serve any context, so page tables have their full width."""
        shapes = self._shapes(descriptor, self.config.context)
        views: dict[str, Any] = {
            name: buffer.tensor[tuple(map(slice, shapes[name]))] for name, buffer in self._buffers.items()
        }
        if descriptor.mode == ForwardMode.ACCEPT:
            assert isinstance(self.model, Decoder)
            self.model.accept(ForwardBatch(**views), self.caches)
            return self.logits[:0]
        hidden = self.model.hidden(ForwardBatch(**views, images=images), self.caches)
        if descriptor.sampled:
            self.model.logits(hidden[: descriptor.sampled], self.logits[: descriptor.sampled])
        return hidden[descriptor.sampled :]

    def execute(
        self, descriptor: BatchDescriptor, longest: int, copies: Sequence[Sequence[int]], images: StepImages | None
    ) -> torch.Tensor:
        """Copies recurrent state between slots, and runs the step. Returns its unsampled outputs' hidden states."""
        self._send(descriptor, longest)
        for source, target in copies:
            ops.copy_pages(self._recurrent, torch.tensor([source]), torch.tensor([target]))
        is_whole_chunk = (
            descriptor.tokens == self.config.step_tokens and descriptor.outputs <= descriptor.sequences == 1
        )
        may_recur = is_whole_chunk or descriptor.tokens <= max(descriptor.sampled, _FEW_TOKENS)
        if images or not (self._records and may_recur):
            return self._run_once(descriptor, images)
        if descriptor.mode == ForwardMode.ACCEPT:
            return self._accepting.run(self.forward, descriptor)
        only_decodes = descriptor.tokens == descriptor.sampled == descriptor.sequences
        return self.replayer.run(self.forward, descriptor, will_recur=only_decodes)
