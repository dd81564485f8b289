"""CAME: Luo et al., 2023, algorithm 2."""

from typing import ClassVar

from .adafactor import rms
from .base import Reference, average, factored_average, plus_decay


class CAME(Reference):
    """As in the authors' code, a vector takes the momentum as its step."""

    OPTIONS: ClassVar = {
        "lr": 2e-4,  # the class has no default
        "eps": (1e-30, 1e-16),
        "clip_threshold": 1.0,
        "betas": (0.9, 0.999, 0.9999),
        "weight_decay": 0.0,
    }

    def change(self, w, g, t, state, group):
        beta1, beta2, beta3 = group["betas"]
        u = g / factored_average(state, "exp_avg_sq", g * g + group["eps"][0], beta2).sqrt()
        u = u / max(1.0, rms(u) / group["clip_threshold"])
        direction = average(state, "exp_avg", u, beta1)
        if g.dim() >= 2:
            instability = factored_average(state, "exp_avg_res", (u - direction).square() + group["eps"][1], beta3)
            direction = direction / instability.sqrt()
        return -group["lr"] * plus_decay(direction, w, group)
