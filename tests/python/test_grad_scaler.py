"""GradScaler's fused protocol, with a real GradScaler."""

import math
import re
import warnings

import pytest
import torch

import leanstep
from support.cases import BY_ID, every_case
from support.runs import assert_identical, clone_params, make_params, noise, params_of, snapshot

ADAMW = BY_ID["adamw"]
with_and_without_unscale = pytest.mark.parametrize("unscale", [False, True], ids=["fused", "unscale_"])


def loss_of(opt, step):
    return sum((p * noise(p.shape, 10 * step + i, 0.01).to(p.device)).sum() for i, p in enumerate(params_of(opt)))


def scaled_step(opt, scaler, loss, unscale=False, overflow=False):
    opt.zero_grad()
    scaler.scale(loss).backward()
    if overflow:
        params_of(opt)[-1].grad.view(-1)[0] = math.inf
    if unscale:
        scaler.unscale_(opt)
    scaler.step(opt)
    scaler.update()


def plain_run(case, device, steps, **options):
    opt = case.build(make_params(device=device), **options)
    for step in steps:
        opt.zero_grad()
        loss_of(opt, step).backward()
        opt.step()
    return snapshot(opt)


@every_case
@with_and_without_unscale
@pytest.mark.parametrize("policy", ["skip_element", "skip_step", "raise"])
def test_an_overflow_changes_nothing_and_the_scale_leaves_no_trace(case, unscale, policy, device):
    opt = case.build(make_params(device=device), nonfinite=policy, max_grad_norm=0.5)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", leanstep.NonFiniteWarning)  # an overflow is routine
        for step in range(5):
            before = snapshot(opt)
            scaled_step(opt, scaler, loss_of(opt, step), unscale, overflow=step in (0, 3))
            if step == 3:
                assert_identical(snapshot(opt), before)
    assert scaler.get_scale() == 256
    assert set(opt.health().values()) == {leanstep.Health(0, 2, None)}
    # Scaling by a power of two is exact.
    assert_identical(snapshot(opt), plain_run(case, device, (1, 2, 4), max_grad_norm=0.5))


def test_fp16_weights_learn_from_gradients_that_would_underflow(device):
    """GradScaler itself refuses to unscale fp16 gradients."""
    param = torch.nn.Parameter(torch.zeros(5000, dtype=torch.float16, device=device))
    opt, scaler = leanstep.SGD([param], lr=1e6), torch.amp.GradScaler(device.type)
    scaled_step(opt, scaler, param.float().sum() * 1e-8)
    assert param.float().mean().item() == pytest.approx(-0.01, rel=2e-3)


def test_a_step_without_gradients_does_nothing(device):
    opt, scaler = ADAMW.build(make_params(device=device)), torch.amp.GradScaler(device.type)
    before = snapshot(opt)
    scaler.scale(torch.ones((), device=device))
    scaler.step(opt)
    assert_identical(snapshot(opt), before)


def train_fp16(opt, scaler, steps, unscale, size_at):
    """An fp16 forward pass over inputs of the size `size_at(step)`. From 1e5 on it overflows, whatever the scale."""
    weight = params_of(opt)[0]
    for step in range(1, steps + 1):
        inputs = (noise((4, 300), step) * size_at(step)).to(weight.device, torch.float16)
        scaled_step(opt, scaler, (inputs @ weight.half().T).float().square().mean(), unscale)
        opt.health()  # lets a GPU's counters arrive


@with_and_without_unscale
def test_a_loss_scale_that_sinks_stops_the_run(unscale, device):
    opt, scaler = ADAMW.build(make_params(device=device)[:1]), torch.amp.GradScaler(device.type, init_scale=1024.0)
    with pytest.raises(leanstep.NonFiniteError, match=r"50 steps.*first bad step was 6, and the lr was 0\.001") as info:
        train_fp16(opt, scaler, 60, unscale, lambda step: 1 if step <= 5 else 1e5)
    message = str(info.value)
    reported = re.search(r"is now (\S+)\. " if unscale else r"went from 1024 to (\S+)\. ", message)
    assert float(reported[1]) in [pytest.approx(2.0**-39, rel=1e-4), pytest.approx(2.0**-40, rel=1e-4)]
    assert "bf16" in message
    (param,) = params_of(opt)
    assert int(opt.state[param]["step"]) == 5
    assert param.isfinite().all()


@with_and_without_unscale
@pytest.mark.filterwarnings("ignore::leanstep.NonFiniteWarning")
def test_a_scale_that_sinks_to_zero_between_good_steps_stops_the_run(unscale, device):
    """No streak of overflows forms, but in the end the scale cannot be undone, and every value is skipped."""
    opt, scaler = ADAMW.build(make_params(device=device)[:1]), torch.amp.GradScaler(device.type)
    with pytest.raises(leanstep.NonFiniteError, match="loss scale"):
        train_fp16(opt, scaler, 300, unscale, lambda step: 1e5 if step % 4 else 1)
    assert params_of(opt)[0].isfinite().all()


def test_a_step_that_raises_leaves_nothing_of_the_scaler_behind():
    """GradScaler would multiply its next scale into a stale one, and a stale flag would skip plain steps."""
    opt = ADAMW.build(make_params(), nonfinite_patience=1)
    scaler, start = torch.amp.GradScaler("cpu"), clone_params(params_of(opt))
    with pytest.raises(leanstep.NonFiniteError):
        scaled_step(opt, scaler, loss_of(opt, 0), overflow=True)
    assert_identical(params_of(opt), start)
    scaler.update()
    scaled_step(opt, scaler, loss_of(opt, 1))
    assert_identical(snapshot(opt), plain_run(ADAMW, "cpu", (1,)))
