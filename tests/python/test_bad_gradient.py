"""One NaN or infinity in a gradient, under the default policy."""

import math
import warnings

import pytest
import torch

import leanstep
from support.cases import every_case, every_state_format, every_weight_dtype
from support.runs import assert_identical, make_params, relative_error, run, set_grads

SPOT = (3, 270)


def after_one_odd_value(case, value, device, dtype=torch.float32, **options):
    """Five good steps, then one with `value` in the first gradient. Returns that weight's history and the optimizer."""
    params = make_params(device=device, dtype=dtype)
    opt = run(case.build(zip(("encoder.weight", "bias", "gain"), params, strict=True), **options), 5)
    p, before, moments = params[0], params[0].detach().clone(), opt.moments(params[0])
    moments = {name: moment.clone() for name, moment in moments.items()}
    set_grads(params, 5)
    p.grad[SPOT] = value
    opt.step()
    return p, before, moments, opt


@every_case
@every_state_format
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.filterwarnings("ignore::leanstep.NonFiniteWarning")
def test_that_weight_waits_and_its_neighbours_step(case, state_bits, value, device):
    p, before, moments, opt = after_one_odd_value(case, value, device, state_bits=state_bits)
    clean, *_ = after_one_odd_value(case, 0.0, device, state_bits=state_bits)

    assert_identical(p[SPOT], before[SPOT])
    with torch.no_grad():
        clean[SPOT] = before[SPOT]
    # Norms and factors lose one element in 4,800, or in a column of 16.
    assert relative_error(p, clean, before) <= (1e-6 if case.elementwise else 0.01)

    for name, moment in opt.moments(p).items():
        assert moment.isfinite().all(), name
        if moment.shape == p.shape:
            one_code = 0 if state_bits == 32 else 0.05 * moments[name][SPOT[0]].abs().max()
            assert (moment[SPOT] - moments[name][SPOT]).abs() <= one_code, name

    run(opt, 3, start=6)
    assert p.isfinite().all()
    assert p[SPOT] != before[SPOT]


@every_case
@every_weight_dtype
def test_the_user_is_told_which_parameter(case, dtype, device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        p, before, _, opt = after_one_odd_value(case, math.nan, device, dtype)
        assert_identical(p[SPOT], before[SPOT])
        health = opt.health()
        run(opt, 3, start=6)  # on a GPU the warning follows an asynchronous copy
    assert list(health) == ["encoder.weight"]
    assert (health["encoder.weight"].skipped_values, health["encoder.weight"].first_bad_step) == (1, 6)
    (message,) = (str(warning.message) for warning in caught if warning.category is leanstep.NonFiniteWarning)
    assert "encoder.weight" in message
