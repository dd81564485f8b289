"""`leanstep doctor`, and what a build says about a GPU that it cannot use."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import leanstep
from leanstep import _native
from leanstep.cli import kernel_checks, main
from leanstep.optim import OPTIMIZERS
from support.cases import every_case
from support.runs import in_train_mode, make_params, params_of, run

CPU = torch.device("cpu")
cpu_only_build = pytest.mark.skipif(bool(_native.cuda_architectures()), reason="this build has CUDA kernels")

WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "transformers", "accelerate"]))  # so that importing them fails
from leanstep.cli import main
sys.exit(main(["doctor"]))
"""


def test_a_healthy_installation_passes_with_torch_alone():
    environment = {**os.environ, "LEANSTEP_CPU": _native.cpu_instruction_sets()[-1]}
    done = subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["CPU", "kernels", environment["LEANSTEP_CPU"]] in [row[:3] for row in rows]
    for fact in (leanstep.__version__, torch.__version__, _native.cuda_architectures() or "CPU only"):
        assert fact in done.stdout
    passed = [row[0] for row in rows if row[1:2] == ["ok"]]
    assert passed == [*(cls.__name__ for cls in OPTIMIZERS.values()), "formats"] * (1 + torch.cuda.device_count())


def layout(opt):
    """What selects the kernel: the rule, and the names and formats of the moments."""
    state = run(in_train_mode(opt), 1).state[params_of(opt)[0]]
    return opt.rule, {name: value.dtype for name, value in state.items() if torch.is_tensor(value)}


@every_case
def test_every_kind_of_state_is_checked(case):
    checked = [
        layout(cls(make_params()[:1], **setting)) for cls in OPTIMIZERS.values() for setting in cls.reference.examples
    ]
    assert layout(case.build(make_params()[:1])) in checked


def break_step(monkeypatch, cls, fault):
    """`fault(optimizer, the weights before the step)` runs after each of the class's steps."""
    real = cls._step

    def faulty(self):
        before = [p.clone() for p in params_of(self)]
        real(self)
        fault(self, before)

    monkeypatch.setattr(cls, "_step", faulty)


def lose_the_last_element(opt, before):
    params_of(opt)[1][-1, -1] = before[1][-1, -1]


def write_nan(opt, before):
    params_of(opt)[2][3] = math.nan


def overshoot(opt, before):
    for p, old in zip(params_of(opt), before, strict=True):
        p.add_(p - old, alpha=0.25)


def lose_the_state(opt, before):
    for name, value in opt.state[params_of(opt)[0]].items():
        if name != "step" and torch.is_tensor(value):
            value.zero_()


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("adagrad", lose_the_last_element),
        ("adagrad", write_nan),
        ("lars", overshoot),
        ("adafactor", overshoot),
        ("lion", lose_the_state),
        ("lamb", lose_the_state),
    ],
)
def test_a_fault_shows_with_every_kind_of_state_and_weights(monkeypatch, name, fault):
    break_step(monkeypatch, OPTIMIZERS[name], fault)
    results = list(kernel_checks.check_optimizer(name, CPU))
    assert results
    assert [result for result in results if result.passed] == []


@pytest.mark.parametrize(("four_bits", "gain", "count"), [(False, 1.1, 5), (True, 2, 3)])
def test_a_wrong_format_shows(monkeypatch, four_bits, gain, count):
    monkeypatch.setattr(kernel_checks, "dequantize", lambda *args, **kw: gain * leanstep.dequantize(*args, **kw))
    results = [result for result in kernel_checks.check_formats(CPU) if (", 4 bits" in result.name) == four_bits]
    assert [result.passed for result in results] == [False] * count


@pytest.fixture
def _lion_and_lars_only(monkeypatch):
    monkeypatch.setattr(kernel_checks, "OPTIMIZERS", {name: OPTIMIZERS[name] for name in ("lion", "lars")})


@pytest.mark.usefixtures("_lion_and_lars_only")
def test_a_mismatch_is_named_and_exits_with_1(monkeypatch, capsys):
    def only_in_fp16(opt, before):
        if before[0].dtype == torch.float16:
            lose_the_last_element(opt, before)

    break_step(monkeypatch, leanstep.Lion, only_in_fp16)
    assert main(["doctor", "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "Lion MISMATCH in 5 of 20 runs" in lines
    assert sum("torch.float16 weights" in line for line in lines) == 5
    assert any(line.startswith("LARS ok") for line in lines)
    assert "All checks passed" not in out
    assert "cpu" in err


@pytest.mark.usefixtures("_lion_and_lars_only")
def test_a_kernel_that_raises_exits_with_1(monkeypatch, capsys):
    def fail(opt, before):
        raise RuntimeError("could not launch a kernel")

    break_step(monkeypatch, leanstep.Lion, fail)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "could not launch a kernel" in capsys.readouterr().out


def test_an_unknown_device_is_refused(capsys):
    assert main(["doctor", "--device", "cuda:99"]) == 2
    assert "choose from cpu" in capsys.readouterr().err


# A GPU that cannot be used. The library's own verdict on each kind of card is tested under tests/simt.

TOO_OLD = "cuda:0 has compute capability 7.0, and leanstep needs 7.5 (Turing) or later. Use a newer card"


class OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)


def model_on_a_gpu():
    return [("bias", torch.zeros(3, requires_grad=True)), ("head", torch.zeros(3).as_subclass(OnGpu).requires_grad_())]


@pytest.fixture
def _old_card(monkeypatch):
    def refuse(index):
        raise TypeError(TOO_OLD)

    card = SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=16 * 2**30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(_native, "require_cuda_device", refuse)


@cpu_only_build
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_cpu_only_build_refuses_cuda_parameters_at_construction(name):
    with pytest.raises(TypeError, match=r"parameter 'head': this build .* no CUDA kernels. .*nvcc.* reinstall"):
        OPTIMIZERS[name](model_on_a_gpu(), lr=0.1)


@pytest.mark.usefixtures("_old_card")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_old_card_is_refused_at_construction(name):
    with pytest.raises(TypeError, match=r"parameter 'head': cuda:0 has compute capability 7\.0.*newer card"):
        OPTIMIZERS[name](model_on_a_gpu(), lr=0.1)


def test_rocm_is_refused_at_construction_but_its_cpu_is_not(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    on_cpu, on_gpu = model_on_a_gpu()
    OPTIMIZERS["adamw"]([on_cpu])
    with pytest.raises(TypeError, match=r"parameter 'head' is on an AMD GPU, and leanstep does not support ROCm"):
        OPTIMIZERS["adamw"]([on_cpu, on_gpu])


def test_a_macs_gpu_is_refused_at_construction(monkeypatch):
    monkeypatch.setattr(OnGpu, "device", torch.device("mps", 0))
    with pytest.raises(TypeError, match=r"parameter 'head' is on mps:0, and leanstep does not support macOS"):
        OPTIMIZERS["adamw"](model_on_a_gpu())


@pytest.mark.usefixtures("_old_card")
def test_the_doctor_lists_an_old_card_and_exits_with_1(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(["doctor", "--device", "cuda:0"]) == 1
    out = capsys.readouterr().out
    assert "Tesla V100, compute capability 7.0, 16 GiB" in out
    assert TOO_OLD in out
