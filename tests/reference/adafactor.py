"""Adafactor: Shazeer and Stern, 2018, with transformers' options."""

from typing import ClassVar

from .base import Reference, average, factored_average


def rms(x):
    return x.square().mean().sqrt().item()


def step_size(t, group):
    warm = t / group["warmup_steps"] if group["warmup_init"] else None
    if group["lr"] is None:
        return min(1e-2 if warm is None else 1e-2 * warm, t**-0.5)
    return group["lr"] * (1.0 if warm is None else min(1.0, warm))


class Adafactor(Reference):
    """Without `lr` the step size follows the relative schedule."""

    OPTIONS: ClassVar = {
        "lr": None,
        "eps": (1e-30, 1e-3),
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "beta1": None,
        "weight_decay": 0.0,
        "scale_parameter": None,
        "relative_step": None,
        "warmup_init": False,
        "warmup_steps": 10_000,
    }

    def change(self, w, g, t, state, group):
        scaled = group["scale_parameter"]
        if scaled is None:  # on, as in transformers, unless lr is all that was given
            scaled = group["lr"] is None or group["relative_step"] is not None
        size = step_size(t, group) * (max(group["eps"][1], rms(w)) if scaled else 1.0)

        beta2 = 1 - t ** group["decay_rate"]
        v = factored_average(state, "exp_avg_sq", g * g + group["eps"][0], beta2)
        direction = g / v.sqrt()
        update = size * direction / max(1.0, rms(direction) / group["clip_threshold"])
        if group["beta1"] is not None:
            update = average(state, "exp_avg", update, group["beta1"])
        return -update - size * group["weight_decay"] * w
