"""Hard gradients for blockwise state. Each function returns a tensor of shape (steps, *SHAPE), a block to a row."""

import torch

from .runs import noise

SHAPE = (16, 256)
STEPS = 2000
SCALE = 0.01

ONE_IN_EACH_BLOCK = torch.zeros(SHAPE, dtype=torch.bool)
ONE_IN_EACH_BLOCK[torch.arange(16), 15 * torch.arange(16) + 3] = True
A_THIRD = (torch.arange(ONE_IN_EACH_BLOCK.numel()) % 3 == 0).view(SHAPE)


def steady(steps=STEPS, seed=0):
    """Independent normal noise."""
    return noise((steps, *SHAPE), seed, SCALE)


def spike(factor, at=100, steps=STEPS):
    """At one step, one gradient in each block is `factor` times the usual size."""
    gradients = steady(steps)
    gradients[at][ONE_IN_EACH_BLOCK] = factor * SCALE
    return gradients


def stopped(start=200, stop=1700, steps=STEPS):
    """A third of the elements have no gradient from `start` to `stop`."""
    gradients = steady(steps)
    gradients[start:stop] *= ~A_THIRD
    return gradients


def log_normal(sigma=2.0, steps=STEPS):
    """Each element has its own scale."""
    return steady(steps) * noise(SHAPE, 1, sigma).exp()


def sparse(share=0.02, steps=STEPS):
    """At each step a random share of the elements have a gradient."""
    return steady(steps) * (torch.rand((steps, *SHAPE), generator=torch.Generator().manual_seed(1)) < share)


def repeating(period, steps=STEPS):
    """A data set that is seen in the same order every `period` steps."""
    return steady(period)[torch.arange(steps) % period]


def drifting(noise_share, steps=STEPS):
    """Each element has a constant gradient, plus noise of `noise_share` times the usual size."""
    return noise(SHAPE, 1, SCALE) + noise_share * steady(steps)


def dead_element(steps, alive=100):
    """One element in each block has its last gradient at step `alive`. Yields step by step, as the run is long."""
    generator = torch.Generator().manual_seed(0)
    scale_after = SCALE * ~ONE_IN_EACH_BLOCK
    for step in range(steps):
        yield torch.randn(SHAPE, generator=generator) * (SCALE if step < alive else scale_after)
