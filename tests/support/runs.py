"""Short, repeatable runs: seeded weights and gradients, and comparisons of what they leave behind."""

import copy

import torch

# Quantized with a ragged last block, quantized as one long row, and too small to quantize.
SHAPES = ((16, 300), (4099,), (5, 7))


def noise(shape, seed, scale=1.0):
    """Normal fp32 values on the CPU, the same for any device and without touching torch's own generator."""
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_params(shapes=SHAPES, device="cpu", dtype=torch.float32, seed=0):
    return [torch.nn.Parameter(noise(shape, seed + i, 0.1).to(device, dtype)) for i, shape in enumerate(shapes)]


def clone_params(params, device=None, dtype=None):
    """Contiguous copies; `clone_params(params, "cpu", torch.float64)` is what the reference takes."""
    return [torch.nn.Parameter(p.detach().to(device, dtype, copy=True).contiguous()) for p in params]


def params_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def set_grads(params, step, scale=0.01):
    """Gradients that depend on the step and the position only. bf16 values, so every weight dtype sees the same."""
    for i, p in enumerate(params):
        p.grad = noise(p.shape, 1000 * (step + 1) + i, scale).bfloat16().to(p.device, p.dtype)


def run(opt, steps, start=0, scale=0.01):
    """Take steps `start` to `start + steps` on the gradients of `set_grads`, and return the optimizer."""
    for step in range(start, start + steps):
        set_grads(params_of(opt), step, scale)
        opt.step()
    return opt


def snapshot(opt):
    """A deep copy of the weights and of the state of each, for `assert_identical`."""
    params = params_of(opt)
    return {
        "weights": [p.detach().clone() for p in params],
        "state": [copy.deepcopy(dict(opt.state.get(p, {}))) for p in params],
    }


def assert_identical(actual, expected, where="value"):
    """Nested containers are equal, and their tensors have the same dtypes, shapes and bits."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        a, b = (x.detach().cpu().contiguous().view(-1) for x in (actual, expected))
        assert a.numel() == 0 or torch.equal(a.view(torch.uint8), b.view(torch.uint8)), f"{where} differs"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_identical(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert_identical(a, b, f"{where}[{i}]")
    else:
        assert actual == expected, where


def relative_error(actual, expected, origin=0.0):
    """‖actual − expected‖ / ‖expected − origin‖. With the first weights as `origin`: a share of the way travelled."""
    actual, expected, origin = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected, origin))
    return ((actual - expected).norm() / (expected - origin).norm()).item()
