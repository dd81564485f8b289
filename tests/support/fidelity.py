"""How far an optimizer's updates are from float64's, when both get the same gradients and never exchange state."""

import math
from dataclasses import dataclass

import torch

STEP_SIZE_LIMIT = 0.02


@dataclass(frozen=True)
class Figures:
    error: float  # RMS of (update − float64 update) over the run, relative to the RMS of the float64 update
    step_size: float  # mean |update| relative to float64's
    flips: float  # share of the updates whose sign is opposite to float64's

    def __str__(self):
        return f"error {self.error:.2%}, step size {self.step_size:.4f}, sign flips {self.flips:.2%}"


def gate(figures, limit):
    """The fidelity gate. `figures` maps each tensor's name to its Figures."""
    assert figures
    for name, measured in figures.items():
        assert measured.error <= limit, f"{name}: the update's error is above {limit:.0%}: {measured}"
        assert abs(measured.step_size - 1) <= STEP_SIZE_LIMIT, f"{name}: the mean step size is off: {measured}"


def mean_error(figures):
    return sum(measured.error for measured in figures.values()) / len(figures)


class Probe:
    """Reads an optimizer's updates. The weights go back to `weights` before each step, so nothing cancels in fp32."""

    def __init__(self, build, shapes, device="cpu", dtype=torch.float32, weights=None):
        self.params = [torch.zeros(shape, device=device, dtype=dtype) for shape in shapes]
        self.weights = weights and [w.to(device, dtype) for w in weights]
        self.opt = build(self.params)

    def step(self, gradients):
        """The updates, valid until the next call."""
        for i, (p, g) in enumerate(zip(self.params, gradients, strict=True)):
            p.copy_(self.weights[i]) if self.weights else p.zero_()
            p.grad = g.to(p.device, p.dtype, copy=True)
        self.opt.step()
        return [p - w for p, w in zip(self.params, self.weights, strict=True)] if self.weights else self.params


def measure(gradients, build_reference, rivals, *, weights=None, where=None, start=0, before_step=None):
    """Run `rivals` beside the reference and return {rival's name: {tensor's name: Figures}}.

    gradients: {tensor's name: an iterable of its gradients}.
    build_reference: makes an optimizer from a list of parameters. rivals: {name: (such a function, device)}.
    weights: for rules that need them to be other than zero. where: a mask of the elements that count.
    start: the first step that counts. before_step: called with (step, optimizer), for every optimizer.
    """
    probes, sums, scale = None, {name: [[0.0] * 3 for _ in gradients] for name in rivals}, None
    for step, current in enumerate(zip(*gradients.values(), strict=True)):
        if probes is None:
            shapes = [g.shape for g in current]
            exact = Probe(build_reference, shapes, dtype=torch.float64, weights=weights)
            probes = {name: Probe(build, shapes, device, weights=weights) for name, (build, device) in rivals.items()}
            scale = [[0.0] * 3 for _ in gradients]
        if before_step:
            for probe in (exact, *probes.values()):
                before_step(step, probe.opt)
        expected = exact.step(current)
        actual = {name: probe.step(current) for name, probe in probes.items()}
        if step < start:
            continue
        for i, update in enumerate(expected):
            wanted = update.view(-1) if where is None else update[where]
            _add(scale[i], wanted.dot(wanted), wanted.abs().sum(), len(wanted))
            for name, updates in actual.items():
                got = updates[i].to("cpu", torch.float64)
                got = got.view(-1) if where is None else got[where]
                gap = got - wanted
                _add(sums[name][i], gap.dot(gap), got.abs().sum(), torch.count_nonzero(got.mul_(wanted) < 0))
    return {
        name: {
            tensor: Figures(math.sqrt(own[0] / whole[0]), own[1] / whole[1], own[2] / whole[2])
            for tensor, own, whole in zip(gradients, sums[name], scale, strict=True)
        }
        for name in rivals
    }


def _add(totals, *terms):
    for i, term in enumerate(terms):
        totals[i] += float(term)


def measure_case(case, gradients, device, options=None, **how):
    """`measure` for one case with quantized state, lr 1 and no decay. A lone stream of gradients is named "weight"."""
    options = {"lr": 1.0, "weight_decay": 0.0, **(options or {})}
    return measure(
        gradients if isinstance(gradients, dict) else {"weight": gradients},
        lambda params: case.build_reference(params, **options),
        {"leanstep": (lambda params: case.build(params, **options), device)},
        **how,
    )["leanstep"]
