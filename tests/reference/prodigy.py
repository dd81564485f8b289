"""Prodigy: Mishchenko and Defazio, 2024, algorithm 4, with prodigyopt's options and scaling."""

import math
from typing import ClassVar

import torch

from .base import Reference, average, plus_decay


class Prodigy(Reference):
    """A group whose lr is 0 is left alone."""

    OPTIONS: ClassVar = {
        "lr": 1.0,
        "betas": (0.9, 0.999),
        "beta3": None,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decouple": True,
        "use_bias_correction": False,
        "safeguard_warmup": False,
        "d0": 1e-6,
        "d_coef": 1.0,
        "growth_rate": math.inf,
        "slice_p": 1,
    }

    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.d = self.largest = self.defaults["d0"]
        self.numerator, self.updates = 0.0, 0

    def survey(self, gradients):
        shared = self.param_groups[0]
        beta3 = shared["beta3"] or math.sqrt(shared["betas"][1])
        numerator, denominator = beta3 * self.numerator, 0.0
        self.old_d, self.sizes = self.d, {}
        for w, g, group in gradients:
            if group["lr"] == 0:
                continue
            (beta1, beta2), t, state = group["betas"], self.updates + 1, self.state[w]
            correction = math.sqrt(1 - beta2**t) / (1 - beta1**t) if group["use_bias_correction"] else 1
            size = self.sizes[id(group)] = self.d * group["lr"] * correction

            def sampled(x, stride=group["slice_p"]):
                return x if stride == 1 else x.flatten()[::stride]

            g = sampled(g if group["decouple"] else plus_decay(g, w, group)) * self.d / group["d0"]
            p0 = state.setdefault("p0", sampled(w).clone())
            numerator += size * torch.sum(g * (p0 - sampled(w))).item()
            state["s"] = beta3 * state.get("s", 0) + (self.d if group["safeguard_warmup"] else size) * g
            denominator += state["s"].abs().sum().item()
        if denominator == 0:
            self.sizes = dict.fromkeys(self.sizes, 0.0)
            return
        estimate = shared["d_coef"] * numerator / denominator
        start = max(self.d, estimate) if self.d == shared["d0"] else self.d
        self.largest = max(self.largest, estimate)
        self.d = min(self.largest, start * shared["growth_rate"])
        self.numerator, self.updates = numerator, self.updates + 1

    def change(self, w, g, t, state, group):
        if group["lr"] == 0:
            return 0
        beta1, beta2 = group["betas"]
        g = g if group["decouple"] else plus_decay(g, w, group)
        m = average(state, "exp_avg", (self.old_d if beta1 else self.d) * g, beta1)
        v = average(state, "exp_avg_sq", (self.old_d * g).square(), beta2)
        direction = m / (v.sqrt() + self.d * group["eps"])
        return -self.sizes[id(group)] * (plus_decay(direction, w, group) if group["decouple"] else direction)
