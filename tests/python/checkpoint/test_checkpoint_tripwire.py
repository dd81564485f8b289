"""torch.optim raises on a state dict with leanstep's codes, and leanstep itself is not affected by how that is done."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_tools import assert_same_moves, new_params, through_a_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from support.cases import every_case_and_four_bits, over
from support.peers import require_oracle
from support.runs import assert_identical, clone_params, params_of, run

IN_TORCH = ["adam", "adamw", "adamw-amsgrad", "sgd-momentum", "sgd-nesterov", "rmsprop", "rmsprop-momentum", "adagrad"]
MESSAGES = "'maximize' must be bool|maximize=int|except `step` tensors|don't support autograd"


def assert_step_raises(theirs):
    before = clone_params(params_of(theirs))
    with pytest.raises((TypeError, RuntimeError, AssertionError), match=MESSAGES):
        run(theirs, 1)
    assert_identical(params_of(theirs), before)


def in_groups(params):
    """The first group is too small to have codes, and must not step either."""
    return [{"params": params[2:]}, {"params": params[:2]}]


@over([*IN_TORCH, "adamw-4bit", "sgd-momentum-4bit"])
@pytest.mark.parametrize("hints", [{}, {"foreach": False, "capturable": True}, {"maximize": True}], ids=str)
def test_torch_raises_before_it_changes_a_weight(case, hints, device):
    ours = run(case.build(in_groups(new_params(device)), **hints), 2)
    theirs = getattr(torch.optim, case.optimizer)(in_groups(new_params(device)))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_step_raises(theirs)


@over(IN_TORCH)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_raises_after_a_distributed_checkpoint_has_cast_the_codes(case, tmp_path):
    model = torch.nn.ParameterList(new_params())
    dcp.save(get_optimizer_state_dict(model, run(case.build(model.parameters()), 2)), checkpoint_id=tmp_path)
    theirs = getattr(torch.optim, case.optimizer)(model.parameters(), **case.options)
    model.zero_grad()
    loaded = get_optimizer_state_dict(model, theirs)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, theirs, loaded)
    assert_step_raises(theirs)


@over(IN_TORCH)
def test_fp32_state_still_goes_on_in_torch(case):
    ours = run(case.build(new_params(), state_bits=32), 2)
    start = clone_params(params_of(ours))
    theirs = getattr(torch.optim, case.optimizer)(clone_params(start))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_same_moves(params_of(run(theirs, 3, start=2)), params_of(run(ours, 3, start=2)), start, 1e-4)


@every_case_and_four_bits
def test_leanstep_keeps_its_own_options(case):
    ours = run(case.build(new_params(), maximize=True), 1)
    resumed = case.build(new_params())
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    for opt in (ours, resumed):
        group = opt.param_groups[0]
        assert group["maximize"] is True
        assert [group[name] for name in ("fused", "foreach", "differentiable")] == [None, None, False]


@over(["prodigy", "schedule-free", "came"])
def test_the_library_that_a_class_follows_does_not_step_on_codes(case):
    theirs = require_oracle(case.optimizer)(new_params(), **case.options)
    theirs.load_state_dict(run(case.build(new_params()), 1).state_dict())
    with pytest.raises((KeyError, TypeError)):
        run(theirs, 1)
    assert_identical(params_of(theirs), new_params())
