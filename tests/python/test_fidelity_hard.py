"""Gradients that are hard on blockwise state, against float64.

`pytest -s tests/python/test_fidelity_hard.py` prints the figures.
"""

import pytest
import torch

from support import gradients
from support.cases import BY_ID, CASES, every_case, every_state_format, over
from support.fidelity import Probe, gate, measure_case
from support.gradients import A_THIRD, ONE_IN_EACH_BLOCK, SHAPE
from support.runs import make_params, noise, relative_error, set_grads

pytestmark = pytest.mark.long

ADAMW = BY_ID["adamw"]
LIMIT = 0.05

HARD = {
    "spike-1e4": (lambda: gradients.spike(1e4), LIMIT),
    "spike-1e5": (lambda: gradients.spike(1e5), LIMIT),
    "spike-1e8": (lambda: gradients.spike(1e8), LIMIT),
    "a-third-stop": (gradients.stopped, LIMIT),
    "sparse": (gradients.sparse, LIMIT),
    "log-normal": (gradients.log_normal, 0.15),
    # Fibonacci periods resonate with a golden-ratio dither, which costs 20% unless its phases are drawn again.
    "period-55": (lambda: gradients.repeating(55), 0.10),
    "period-89": (lambda: gradients.repeating(89), 0.10),
    "period-144": (lambda: gradients.repeating(144), 0.10),
}


def check(figures, report, limit=LIMIT):
    report("update", figures["weight"])
    gate(figures, limit)


@pytest.mark.parametrize("kind", HARD)
def test_adamw_on_hard_gradients(kind, device, report):
    generate, limit = HARD[kind]
    check(measure_case(ADAMW, generate(), device), report, limit)


@over(["adamw-amsgrad", "rmsprop", "rmsprop-momentum", "adagrad", "ademamix", "lamb"])
def test_a_spikes_neighbours_move_as_in_float64(case, device, report):
    stream = gradients.spike(1e5, steps=600)
    check(measure_case(case, stream, device, where=~ONE_IN_EACH_BLOCK, start=100), report)


@pytest.mark.slow
def test_a_dead_elements_neighbours_at_step_60000(device, report):
    stream = gradients.dead_element(60_000)
    check(measure_case(ADAMW, stream, device, where=~ONE_IN_EACH_BLOCK, start=59_000), report)


def test_stopped_elements_lose_their_moments(device, report):
    probe = Probe(lambda params: ADAMW.build(params, lr=1.0, weight_decay=0.0), [SHAPE], device)
    for step, g in enumerate(gradients.stopped(start=200, stop=2200, steps=2200)):
        if step == 200:
            before = probe.opt.moments(probe.params[0])["exp_avg_sq"].cpu()
        (update,) = probe.step([g])
    after = {name: moment.cpu() for name, moment in probe.opt.moments(probe.params[0]).items()}
    decay = (after["exp_avg_sq"] / before)[A_THIRD].mean().item()
    report("v after 2,000 steps without a gradient", f"{decay:.4f} of its start; exactly {0.999**2000:.4f}")
    assert decay == pytest.approx(0.999**2000, rel=0.04)  # 2% of the root
    assert not after["exp_avg"][A_THIRD].any()
    assert not update.cpu()[A_THIRD].any()


@over([case for case in CASES if case.state_bytes and case.optimizer not in ("Lion", "Muon", "AdamWScheduleFree")])
def test_stopped_elements_come_to_rest(case, device):
    """AdEMAMix is meant to coast on its slow moment, so that is switched off. The rules left out never rest."""
    options = {"lr": 1.0, "weight_decay": 0.0, **({"alpha": 0.0} if case.optimizer == "AdEMAMix" else {})}
    probe = Probe(lambda params: case.build(params, **options), [SHAPE], device)
    for g in gradients.stopped(start=50, stop=500, steps=500):
        (update,) = probe.step([g])
    size = update.cpu().abs()
    assert size[A_THIRD].max() < 1e-6 * size[~A_THIRD].mean()


@every_case
@pytest.mark.parametrize("eps", [None, 0.0], ids=["default-eps", "eps-0"])
def test_an_element_that_never_had_a_gradient_never_moves(case, eps, device):
    (p,) = make_params([SHAPE], device)
    idle = A_THIRD.clone()
    if case.optimizer == "Muon":  # its iteration mixes all elements, but leaves a row of zeros
        idle[:] = False
    idle[5] = True  # and a whole block
    idle, start = idle.to(device), p.detach().clone()
    options = {"weight_decay": 0.0}
    if eps is not None and case.optimizer not in ("SGD", "Lion"):
        options["eps"] = {"Adafactor": (eps, 1e-3), "CAME": (eps, eps), "Muon": 1e-30}.get(case.optimizer, eps)
    opt = case.build([p], **options)
    for step in range(70):
        set_grads([p], step)
        p.grad[idle] = 0
        opt.step()
    assert torch.equal(p[idle], start[idle])
    assert p.isfinite().all()
    assert (p != start)[~idle].float().mean() > 0.85  # Lion's 70 signs cancel for one element in ten


@pytest.mark.parametrize("where", [None, ~A_THIRD], ids=["all", "neighbours"])
@pytest.mark.parametrize("switch_at", [0, 300], ids=["from-the-start", "mid-run"])
def test_betas_under_which_the_ratio_is_unbounded(switch_at, where, device, report):
    """With β₁² > β₂, a stopped element's m / √v grows to thousands; its neighbours must not pay for that."""

    def switch(step, opt):
        if step == switch_at:
            opt.param_groups[0]["betas"] = (0.9, 0.5)

    stream = gradients.stopped(start=400, stop=700, steps=1000)
    check(measure_case(ADAMW, stream, device, where=where, start=switch_at, before_step=switch), report)


def test_betas_can_become_safe_again(device, report):
    def switch(step, opt):
        opt.param_groups[0]["betas"] = (0.9, 0.5) if 200 <= step < 400 else (0.9, 0.999)

    check(measure_case(ADAMW, gradients.steady(600), device, before_step=switch), report)


@over(["adamw", "rmsprop", "adagrad", "ademamix", "lamb"])
@pytest.mark.parametrize("scale", [1.0, 1e-10], ids="{:g}".format)
def test_eps_zero(case, scale, device, report):
    """At the smaller scale the gradients are near 1e-12, where the default eps would stop them."""
    stream = scale * gradients.stopped(start=100, stop=400, steps=500)
    check(measure_case(case, stream, device, {"eps": 0.0}), report)


def bounded(size, steps):
    return size * noise((steps, *SHAPE), 0).clamp(-3, 3) / 3


@every_case
@every_state_format
@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e15], ids="{:g}".format)
def test_tiny_and_huge_gradients_move_weights_as_in_float64(case, state_bits, size, device):
    if case.optimizer == "Muon":  # these two have narrower ranges, which docs/formats.md gives
        size = min(size, 2.0**46)
    if case.options.get("cautious"):
        size = max(size, 1e-17)
    options = {"lr": 1.0, "weight_decay": 0.0, "max_grad_norm": None}
    ours = Probe(lambda params: case.build(params, state_bits=state_bits, **options), [SHAPE], device)
    exact = Probe(lambda params: case.build_reference(params, **options), [SHAPE], dtype=torch.float64)
    actual, expected = (torch.stack([probe.step([g])[0].clone() for g in bounded(size, 20)]) for probe in (ours, exact))
    limit = 1e-5 if state_bits == 32 else 0.25 if case.optimizer == "Lion" else LIMIT
    assert relative_error(actual, expected) <= limit


@over(["adamw", "adamw-amsgrad", "ademamix", "lamb", "sgd-momentum"])
def test_gradients_of_1e20_move_weights_as_in_float64(case, device, report):
    """Their squares overflow fp32, but for these 20 steps (1 − β₂) × their sum does not."""
    check(measure_case(case, bounded(1e20, 20), device, {"max_grad_norm": None}), report)


@every_case
@every_state_format
@pytest.mark.parametrize("size", [1e-20, 1e20, 1e30], ids="{:g}".format)
@pytest.mark.parametrize("extent", ["all", "one-a-block"])
def test_extreme_gradients_leave_weights_and_state_finite(case, state_bits, size, extent, device):
    (p,) = make_params([SHAPE], device)
    opt = case.build([p], state_bits=state_bits)
    extreme, ordinary = bounded(size, 15), gradients.steady(20)
    if extent == "one-a-block":
        extreme = torch.where(ONE_IN_EACH_BLOCK, extreme, ordinary[:15])
    for g in (*extreme, *ordinary[15:]):
        p.grad = g.to(device)
        opt.step()
    assert p.isfinite().all()
    assert all(moment.isfinite().all() for moment in opt.moments(p).values())
    assert not opt.health(), "finite gradients were reported as skipped"
