"""State that other code edits. It acts as torch's would, or the optimizer raises and names `set_moments`."""

import copy
import pickle
import weakref

import pytest
import torch

import leanstep
from support.cases import BY_ID, CASES, FOUR_BIT, over
from support.runs import (
    assert_follows,
    assert_identical,
    clone_params,
    make_params,
    noise,
    relative_error,
    run,
    set_grads,
    snapshot,
)

# Rows of two blocks, rows too narrow for blocks of their own, and fp32 state.
SHAPES = ((32, 512), (600, 8), (5, 7))
WITH_CODES = [case for case in (*CASES, *FOUR_BIT) if case.state_bytes]
# Factors have no rows of the weight's to zero, and 4-bit codes of a narrow tensor have half its rows.
BY_ROW = [case for case in WITH_CODES if case.optimizer not in ("Adafactor", "CAME")]
ADAMW = BY_ID["adamw"]
ROWS = [1, 2, 4]
NOT_MOMENTS = ("step", "residual", "lr_max", "weight_sum")


def moment_names(state):
    tensors = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
    return [name for name in tensors if name not in NOT_MOMENTS and not name.endswith("_header")]


def edit_moments(opt, edit, params=None):
    """Calls edit(state, name, weight) as code that is written for torch would: on each moment, and on no header."""
    for p in params or list(opt.state):
        for name in moment_names(opt.state[p]):
            edit(opt.state[p], name, p)


def zero(state, name, p):
    state[name].zero_()


def zero_unseen(state, name, p):
    state[name].data.zero_()  # which does not count as a write to the tensor


def zero_rows(state, name, p):
    state[name][ROWS] = 0


def zero_columns(state, name, p):
    state[name][:, 3:5] = 0


def prune(state, name, p):
    state[name].mul_(noise(p.shape, 7).to(p.device) > 1.5)


def replace_by_zeros(state, name, p):
    state[name] = torch.zeros_like(p if state[name].ndim == p.ndim else state[name])


def replace_by_zero_codes(state, name, p):
    state[name] = torch.zeros_like(state[name])


def replace_by_pruned_codes(state, name, p):
    state[name] = state[name] * (noise(p.shape, 7).to(p.device) > 0)


def assert_follows_the_reference_after(edit, case, device, shapes=SHAPES, then=lambda opt: opt):
    """Both get the edit after 40 steps. Gradients then shrink, so that any of the old second moment would show."""
    params = make_params(shapes, device)
    exact = clone_params(params, "cpu", torch.float64)
    options = {"weight_decay": 0} if case.elementwise else {}
    opt, reference = run(case.build(params, **options), 40), run(case.build_reference(exact, **options), 40)
    edit_moments(opt, edit)
    edit_moments(reference, edit)
    with torch.no_grad():
        for p, q in zip(params, exact, strict=True):
            p.copy_(q)
    start = clone_params(params)
    run(then(opt), 5, start=40, scale=1e-4)
    run(reference, 5, start=40, scale=1e-4)
    if edit is zero_rows and case.storage:  # the other rows' steps are all old momentum, with 4 bits' rounding error
        params, exact, start = ([p[ROWS] for p in each] for each in (params, exact, start))
    assert_follows(case, params, exact, start, 5, case.storage.get("state_bits", 8))


@over(WITH_CODES)
@pytest.mark.parametrize("edit", [zero, zero_unseen, replace_by_zeros, replace_by_zero_codes])
def test_a_restart(case, edit, device):
    assert_follows_the_reference_after(edit, case, device)


@over(BY_ROW)
def test_a_restart_of_some_rows(case, device):
    assert_follows_the_reference_after(zero_rows, case, device, SHAPES[:1] if case.storage else SHAPES)


@over([case for case in BY_ROW if not case.storage])
@pytest.mark.parametrize("edit", [zero_columns, prune, replace_by_pruned_codes])
def test_scattered_zeros(case, edit, device):
    assert_follows_the_reference_after(edit, case, device)


@over(["adamw", "adamw-4bit", "rmsprop", "adagrad"])
@pytest.mark.parametrize("edit", [zero, zero_unseen, zero_rows, replace_by_zeros])
def test_a_checkpoint_saved_straight_after_a_restart(case, edit, device):
    def resumed(opt):
        new = case.build(opt.param_groups[0]["params"])
        new.load_state_dict(copy.deepcopy(opt.state_dict()))
        return new

    assert_follows_the_reference_after(edit, case, device, SHAPES[:1], resumed)


@pytest.mark.parametrize("edit", [zero, zero_columns, replace_by_zeros])
def test_a_restart_under_torch_compile(edit):
    class Compiled:
        def __init__(self, params, **options):
            self.opt = ADAMW.build(params, **options)
            self.param_groups, self.state = self.opt.param_groups, self.opt.state
            self.step = torch.compile(self.opt.step, backend="inductor" if edit is zero_columns else "eager")

    class Case:
        optimizer, elementwise, storage, build, build_reference = (
            "AdamW",
            True,
            ADAMW.storage,
            Compiled,
            ADAMW.build_reference,
        )

    torch.compiler.reset()
    assert_follows_the_reference_after(edit, Case, "cpu", SHAPES[:2])


@pytest.mark.parametrize("part", [lambda moment: moment, lambda moment: moment.to_local()], ids=["whole", "local"])
def test_zeros_in_a_dtensor(part, cpu_mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    (plain,) = make_params(SHAPES[:1])
    sharded = torch.nn.Parameter(distribute_tensor(plain.detach().clone(), cpu_mesh, [Shard(0)]))
    ours, expected = ADAMW.build([sharded]), ADAMW.build([plain])
    mask = noise(plain.shape, 0) > 0
    for step in range(6):
        set_grads([plain], step)
        sharded.grad = distribute_tensor(plain.grad, cpu_mesh, [Shard(0)])
        ours.step()
        expected.step()
        for name in ("exp_avg", "exp_avg_sq") if step == 3 else ():
            expected.state[plain][name].mul_(mask)
            part(ours.state[sharded][name]).mul_(part(distribute_tensor(mask, cpu_mesh, [Shard(0)])))
    assert_identical(sharded.full_tensor(), plain)


@pytest.mark.parametrize("zero_step", [0, 0.0, torch.tensor(0.0), None], ids=repr)
def test_a_restart_that_also_resets_the_step_count(zero_step, device):
    params = make_params(SHAPES, device)
    opt = run(ADAMW.build(params), 5)
    fresh = ADAMW.build(clone_params(params))
    edit_moments(opt, zero)
    for state in opt.state.values():
        state["step"] = state["step"].zero_() if zero_step is None else zero_step
    run(opt, 3)
    for p, q in zip(params, run(fresh, 3).param_groups[0]["params"], strict=True):
        torch.testing.assert_close(p, q, rtol=0, atol=1e-7)


def test_a_dict_that_was_taken_once_serves_for_every_restart():
    (p,) = make_params(SHAPES[:1])
    opt = run(ADAMW.build([p]), 1)
    state = opt.state[p]
    for _ in range(2):
        state.update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        assert not any(moment.any() for moment in opt.moments(p).values())
        run(opt, 2)


def copy_all(opt):
    for state in opt.state.values():
        state.update(
            {name: value.cpu().clone().to(value.device) for name, value in state.items() if torch.is_tensor(value)}
        )


def copy_in_inference_mode(opt):
    with torch.inference_mode():
        copy_all(opt)


def copy_the_codes(opt):
    edit_moments(opt, lambda state, name, p: state.update({name: state[name].clone()}))


def restore_in_place(opt):
    for state in opt.state.values():
        for value in filter(torch.is_tensor, state.values()):
            value.copy_(value.clone())


def swap_data(opt):
    for state in opt.state.values():
        for value in filter(torch.is_tensor, state.values()):
            value.data = value.data.clone()


@over(WITH_CODES)
def test_a_faithful_copy_goes_on_bit_for_bit(case, device):
    """The gradients span 12 orders of magnitude and have dead columns, so that every kind of grid is met."""
    opts = [case.build(make_params(SHAPES, device)) for _ in range(2)]
    copies = [copy_all, copy_the_codes, restore_in_place, swap_data, copy_in_inference_mode]
    for step in range(20):
        for opt in opts:
            for p in opt.param_groups[0]["params"]:
                scales = (noise(p.shape, 1) * (step // 5 * 3)).exp() * (noise(p.shape[1:], 2) > -1 + (step < 10) * -9)
                p.grad = ((noise(p.shape, step) if step > 4 else 1) * scales * 1e-4).to(device)
            opt.step()
        copies[step % 5](opts[0])
    assert_identical(snapshot(opts[0]), snapshot(opts[1]))


def assert_refused(opt, match="set_moments"):
    before = snapshot(opt)
    set_grads(opt.param_groups[0]["params"], 0)
    for action in (opt.step, opt.step, opt.state_dict, opt.export_state_dict, lambda: pickle.dumps(opt)):
        with pytest.raises(ValueError, match=match):
            action()
    assert_identical(snapshot(opt), before)


@over(WITH_CODES)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 0.5,
        lambda x: x.float(),
        lambda x: x.long(),
        lambda x: x.roll(1, 0),
        lambda x: x // 2,
        torch.ones_like,
    ],
    ids=["scaled", "cast", "widened", "rows-moved", "halved", "ones"],
)
def test_codes_that_were_replaced(case, change, device):
    params = make_params(SHAPES, device)
    opt = run(case.build(params), 5)
    state = opt.state[params[0]]
    state.update({name: change(state[name]) for name in moment_names(state) if f"{name}_header" in state})
    assert_refused(opt)


@over([case for case in WITH_CODES if not case.storage])
@pytest.mark.parametrize(
    "change",
    [lambda x: x.fill_(1), lambda x: x.clamp_(-20, 20), lambda x: x.copy_(x * 0.3)],
    ids=["filled", "clamped", "scaled"],
)
def test_codes_that_were_edited_in_place(case, change, device):
    params = make_params(SHAPES, device)
    opt = run(case.build(params), 5)
    edit_moments(opt, lambda state, name, p: change(state[name]) if f"{name}_header" in state else None, params[:1])
    assert_refused(opt)


def test_a_row_that_is_copied_over_another_in_place():
    (p,) = make_params(SHAPES[:1])
    opt = run(ADAMW.build([p]), 20)
    edit_moments(opt, lambda state, name, p: state[name][3].copy_(state[name][4]))
    assert_refused(opt)


@over(["adamw", "adamw-amsgrad", "adamw-4bit", "ademamix", "lamb"])
@pytest.mark.parametrize("edit", [zero, zero_rows, replace_by_zeros])
def test_a_second_moment_that_is_zeroed_under_its_first(case, edit):
    (p,) = make_params(SHAPES[:1])
    opt = run(case.build([p]), 5)
    edit(opt.state[p], "exp_avg_sq", p)
    assert_refused(opt, "relative to exp_avg_sq.*set_moments")


def test_a_moment_that_only_torch_keeps():
    (p,) = make_params(SHAPES[:1])
    opt = run(BY_ID["rmsprop-centered"].build([p]), 5)
    opt.state[p]["square_avg"] = torch.zeros_like(p)
    assert_refused(opt)


def without_first_columns(tensor):
    return tensor[:, 64:].clone() if tensor.shape == (32, 512) else tensor


@over([case for case in WITH_CODES if not case.storage])
def test_a_weight_and_its_state_that_lose_columns(case, device):
    (p,) = make_params(SHAPES[:1], device)
    opt = run(case.build([p]), 5)
    p.data, p.grad = without_first_columns(p.data), None
    edit_moments(opt, lambda state, name, p: state.update({name: without_first_columns(state[name])}))
    assert_refused(opt)


def test_a_checkpoint_that_has_lost_columns():
    saved = run(ADAMW.build(make_params(SHAPES[:1])), 20).state_dict()
    saved["state"][0].update(
        {name: without_first_columns(saved["state"][0][name]) for name in ("exp_avg", "exp_avg_sq")}
    )
    with pytest.raises(leanstep.CheckpointError, match="set_moments"):
        ADAMW.build(make_params([(32, 448)])).load_state_dict(saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fp32_state_can_be_edited_freely(dtype, device):
    params = make_params(SHAPES, device)
    theirs = clone_params(params)
    opts = [run(ADAMW.build(params, state_bits=32), 5), run(torch.optim.AdamW(theirs, **ADAMW.options), 5)]
    for opt, kind in zip(opts, (dtype, torch.float32), strict=True):
        for state in opt.state.values():
            state["exp_avg"] = state["exp_avg"].flip(0).to(kind).mul_(0.25)
            state["exp_avg_sq"] = state["exp_avg_sq"][0].to(kind).expand(state["exp_avg"].shape)
            state["step"] = torch.tensor(2.0)
        for state in opts[1].state.values():
            state["exp_avg_sq"] = state["exp_avg_sq"].contiguous()  # torch writes into it as it is
        run(opt, 5, start=5)
    for p, q, first in zip(params, theirs, make_params(SHAPES), strict=True):
        assert relative_error(p, q, first) < 1e-4


def test_state_that_is_moved_away_is_freed():
    (p,) = make_params(SHAPES[:1])
    opt = run(ADAMW.build([p]), 2)
    old = [weakref.ref(value) for value in opt.state[p].values() if torch.is_tensor(value)]
    copy_all(opt)
    assert [each() for each in old] == [None] * 5
