"""Capturing graphs from several threads, with CUDA mocked."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from tokenmill.runtime.graphs import GraphCapturer


def test_two_engines_capture_in_turn():
    first_began, second_began = threading.Event(), threading.Event()

    def first_step():
        first_began.set()
        return second_began.wait(0.5)

    def second_step():
        second_began.set()
        return gc.isenabled()

    cuda = dict.fromkeys(["CUDAGraph", "graph_pool_handle", "Stream"], mock.DEFAULT)
    with (
        mock.patch.multiple(torch.cuda, graph=lambda *_, **__: contextlib.nullcontext(), **cuda),
        ThreadPoolExecutor(1) as other_thread,
    ):
        first = other_thread.submit(GraphCapturer(torch.device("cpu")), first_step)
        assert first_began.wait(30)
        _, collecting = GraphCapturer(torch.device("cpu"))(second_step)
        _, overlapped = first.result()
    assert not overlapped
    assert not collecting
    assert gc.isenabled()
