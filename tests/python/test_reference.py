"""The reference agrees with optimizers written by others, and the parity settings can tell a dropped argument."""

import pytest

import reference
from support import peers
from support.settings import SETTINGS, TOLERANCE, distance, over, train


@over([setting for setting in SETTINGS if setting.has_peer])
def test_reference_matches_its_peer_in_float64(setting):
    expected = train(peers.require_oracle(setting.optimizer), setting.options)
    actual = train(getattr(reference, setting.optimizer), setting.options)
    assert distance(actual, expected) < 1e-12


@over([setting for setting in SETTINGS if setting.tested])
def test_ignoring_any_one_argument_would_fail_parity(setting):
    cls = getattr(reference, setting.optimizer)
    expected = train(cls, setting.options)
    for name in setting.tested:
        without = {key: value for key, value in setting.options.items() if key != name}
        assert distance(train(cls, without), expected) > 20 * TOLERANCE, name


@pytest.mark.parametrize("optimizer", reference.__all__)
def test_every_option_has_a_setting(optimizer):
    tested = {name for setting in SETTINGS if setting.optimizer == optimizer for name in setting.tested}
    implied = {"decoupled_weight_decay"} if optimizer == "AdamW" else set()
    assert tested >= {*getattr(reference, optimizer).OPTIONS, "maximize", "max_grad_norm"} - implied
