"""Each client trains a tiny model with AdamW. LEANSTEP_TEST_CLIENTS=all runs every optimizer instead."""

import os
import random

import pytest
import torch

from support.cases import BY_ID

_EVERY = [
    "adam",
    "adamw",
    "sgd-momentum",
    "rmsprop",
    "adagrad",
    "lion",
    "ademamix",
    "lamb",
    "lars-momentum",
    "adafactor",
]


@pytest.fixture(params=_EVERY if os.environ.get("LEANSTEP_TEST_CLIENTS") == "all" else ["adamw"])
def case(request):
    return BY_ID[request.param]


@pytest.fixture(autouse=True)
def _contained():
    """These libraries seed the global generators and set environment variables."""
    environment, state = dict(os.environ), random.getstate()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    random.setstate(state)
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps its settings in singletons."""
    state = pytest.importorskip("accelerate.state")

    def reset():
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()

    reset()
    yield
    reset()
