"""What is particular to Muon. The files that run every case cover the rest."""

import copy

import pytest
import torch

import leanstep
from leanstep._runtime import newton_schulz
from support.runs import assert_identical, clone_params, make_params, params_of, relative_error, run, snapshot

MATRICES = ((40, 300), (300, 40), (40, 300), (5, 7))
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


@pytest.fixture
def _torch_iterates_exactly(monkeypatch):
    """torch's Muon casts to bf16, which would hide any error below a few percent."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def distances(opt, other, start):
    return [relative_error(*tensors) for tensors in zip(params_of(opt), params_of(other), start, strict=True)]


@needs_torchs
@pytest.mark.usefixtures("_torch_iterates_exactly")
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "eps": 1.0}],
    ids=str,
)
def test_it_is_torchs(options, device):
    start = make_params(MATRICES)
    ours = run(leanstep.Muon(clone_params(start, device), 0.02, state_bits=32, ns_bits=32, **options), 50)
    theirs = run(torch.optim.Muon(clone_params(start, dtype=torch.float64), 0.02, **options), 50)
    assert max(distances(ours, theirs, start)) < 1e-5


@needs_torchs
def test_in_bf16_it_is_as_near_to_the_exact_step_as_torchs(device):
    start = make_params(MATRICES[:3])
    exact, ours = (run(leanstep.Muon(clone_params(start, device), state_bits=32, ns_bits=n), 5) for n in (32, 16))
    theirs = run(torch.optim.Muon(clone_params(start, device)), 5)
    for own, other in zip(distances(ours, exact, start), distances(theirs, exact, start), strict=True):
        assert 0.5 * other < own < 1.5 * other


@needs_torchs
@pytest.mark.usefixtures("_torch_iterates_exactly")
def test_it_is_torchs_on_matrices_that_a_cpu_multiplies_in_strips(device):
    start = make_params([(512, 700), (512, 700), (600, 515)])
    ours = run(leanstep.Muon(clone_params(start, device), 0.02, state_bits=32, ns_bits=32), 2)
    theirs = run(torch.optim.Muon(clone_params(start, dtype=torch.float64), 0.02), 2)
    assert max(distances(ours, theirs, start)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_in_strips_does_not_read_what_its_memory_held(dtype):
    (x,) = make_params([(100, 130)], dtype=dtype)
    gram = torch.full((100, 100), torch.nan, dtype=dtype)
    newton_schulz._symmetric_product(x.detach(), gram, beta=0, alpha=1)
    assert relative_error(gram, x.double() @ x.double().T) < 2 * torch.finfo(dtype).eps


def test_matrices_of_one_shape_are_batched_across_groups(monkeypatch, device):
    batches, iterate = [], newton_schulz.Iteration.run
    monkeypatch.setattr(newton_schulz.Iteration, "run", lambda own, x: batches.append(x.shape) or iterate(own, x))
    params = make_params([*MATRICES, (8, 4, 3, 3), (9,)], device)
    run(leanstep.Muon([{"params": params[:2], "lr": 0.1}, {"params": params[2:]}]), 1)
    assert sorted(batches) == [(1, 5, 7), (1, 8, 36), (1, 300, 40), (2, 40, 300)]


def test_vectors_and_marked_groups_take_8_bit_adamws_step(device):
    shapes = ((4099,), (40, 300), (16, 300))
    ours, theirs = make_params(shapes, device), make_params(shapes, device)
    groups = [{"params": ours[:2]}, {"params": ours[2:], "use_muon": False}]
    muon = run(leanstep.Muon(groups, adamw_betas=(0.8, 0.95), adamw_eps=1e-4), 5)
    adamw = run(leanstep.AdamW(theirs, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.1), 5)
    for part in ("weights", "state"):
        assert_identical(snapshot(muon)[part][::2], snapshot(adamw)[part][::2])
    assert muon.moments(ours[1]).keys() == {"momentum_buffer"}


def test_its_state_takes_a_byte_and_a_bit():
    (p,) = make_params([(768, 768)])
    assert run(leanstep.Muon([p]), 1).state_bytes() / p.numel() <= 1.1


def test_for_model_leaves_the_embeddings_and_the_output_layer_to_adamw():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 3))
    model[1].bias.requires_grad_(False)
    inner, outer = leanstep.Muon.for_model(model, lr=0.5).param_groups
    assert list(map(id, inner["params"])) == [id(model[1].weight), id(model[2].bias)]
    assert list(map(id, outer["params"])) == [id(model[0].weight), id(model[2].weight)]
    assert (inner["use_muon"], outer["use_muon"], outer["lr"]) == (True, False, 0.5)


def test_autocast_does_not_reach_the_products(device):
    plain = run(leanstep.Muon(make_params(MATRICES, device), ns_bits=32), 2)
    with torch.autocast(device.type, torch.bfloat16):
        assert_identical(snapshot(run(leanstep.Muon(make_params(MATRICES, device), ns_bits=32), 2)), snapshot(plain))


def test_products_that_run_out_of_memory_leave_the_weights_and_the_moments(monkeypatch, device):
    opt = run(leanstep.Muon(make_params([(9,), *MATRICES], device)), 1)
    before = [(p.clone(), opt.moments(p)) for p in params_of(opt)]

    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(newton_schulz.Iteration, "run", fail)
    with pytest.raises(torch.OutOfMemoryError):
        run(opt, 1)
    assert_identical([(p.clone(), opt.moments(p)) for p in params_of(opt)], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adjust_lr_fn": "spectral"}, "adjust_lr_fn is 'spectral'"),
        ({"ns_coefficients": (1, 2)}, "must be 3 numbers"),
        ({"ns_steps": 100}, "below 100"),
        ({"ns_steps": 2.5}, "ns_steps must be a whole number"),
        ({"ns_bits": 8}, "ns_bits is 8"),
        ({"momentum": 1.0}, "momentum is 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        leanstep.Muon(make_params(), **options)


@needs_torchs
@pytest.mark.usefixtures("_torch_iterates_exactly")
class TestCheckpoints:
    @pytest.mark.parametrize(("state_bits", "limit"), [(32, 1e-4), (8, 0.05)])
    def test_torchs_run_goes_on_and_comes_back(self, state_bits, limit):
        theirs = run(torch.optim.Muon(make_params(MATRICES), lr=0.02, momentum=0.9), 5)
        start = clone_params(params_of(theirs))
        ours = leanstep.Muon(clone_params(start), state_bits=state_bits, ns_bits=32)
        ours.load_state_dict(theirs.state_dict())
        back = torch.optim.Muon(clone_params(params_of(run(ours, 3, start=5))))
        back.load_state_dict(ours.export_state_dict())
        assert max(distances(run(back, 3, start=8), run(theirs, 6, start=5), start)) < limit

    def test_the_run_of_torchs_muon_and_adamw_goes_on_in_one_optimizer(self):
        params = make_params([(40, 300), (16, 300), (9,)])
        pair = torch.optim.Muon(params[:1], lr=0.02), torch.optim.AdamW(params[1:], betas=(0.8, 0.9), eps=1e-4)
        muon, adamw = (copy.deepcopy(run(each, 5).state_dict()) for each in pair)
        joined = {
            "state": muon["state"] | {1 + key: state for key, state in adamw["state"].items()},
            "param_groups": [*muon["param_groups"], {**adamw["param_groups"][0], "params": [1, 2]}],
        }
        start, own = clone_params(params), clone_params(params)
        ours = leanstep.Muon([{"params": own[:1]}, {"params": own[1:]}], state_bits=32, ns_bits=32)
        ours.load_state_dict(joined)
        for each in pair:
            run(each, 1, start=5)
        for p, q in zip(own, params, strict=True):
            p.grad = q.grad
        ours.step()
        assert max(relative_error(*tensors) for tensors in zip(own, params, start, strict=True)) < 1e-4
        exported = ours.export_state_dict()["param_groups"][1]
        assert exported == {**adamw["param_groups"][0], "params": [1, 2]}

    def test_torchs_muon_does_not_step_on_codes(self):
        theirs = torch.optim.Muon(make_params(MATRICES))
        theirs.load_state_dict(run(leanstep.Muon(make_params(MATRICES)), 1).state_dict())
        with pytest.raises(TypeError):
            run(theirs, 1)
        assert_identical(params_of(theirs), make_params(MATRICES))

    def test_an_export_of_what_torchs_muon_refuses_warns(self):
        with pytest.warns(UserWarning, match="not matrices"):
            run(leanstep.Muon(make_params()), 1).export_state_dict()
