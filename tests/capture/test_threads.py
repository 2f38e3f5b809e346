"""A capture beside a thread that draws random numbers, as a prefetching one does."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from support.small_models import Forward, emulated
from torch import nn


@pytest.fixture
def draws():
    """What another thread has drawn so far from Python, NumPy and torch."""
    drawn, done = [], threading.Event()
    random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def prefetch():
        while not done.wait(0.0005):
            drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    thread = threading.Thread(target=prefetch)
    thread.start()
    yield drawn
    done.set()
    thread.join()


def slow(forward):
    def call(module, x):
        time.sleep(0.01)
        return forward(x)

    return Forward(call)


def test_another_threads_draws_are_neither_blamed_on_the_model_nor_disturbed(draws):
    model = slow(lambda x: nn.functional.dropout(x, 0.5) + torch.randn_like(x) + torch.rand(2, 3))
    assert emulated().check(model, (torch.ones(2, 3),)) == []
    assert emulated().check(slow(torch.sin), (torch.ones(2, 3),), verify=True) == []
    time.sleep(0.01)
    python, numpy, tensors = random.Random(1), np.random.RandomState(1), torch.Generator().manual_seed(1)
    found = list(draws)
    assert len(found) > 2
    assert found == [(python.random(), numpy.rand(), torch.rand((), generator=tensors).item()) for _ in found]


@pytest.mark.parametrize(
    "draw", [random.random, lambda: random.randint(1, 9), np.random.rand, lambda: np.random.beta(1, 1)]
)
def test_the_models_own_draw_is_still_found(draws, draw):
    model = nn.Sequential(slow(torch.sin), slow(lambda x: x * draw()))
    (problem,) = emulated().check(model, (torch.ones(2, 3),))
    assert problem.scope == "1" and "random numbers" in problem.message
