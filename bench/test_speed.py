"""The speed gates. Each is a ratio to a rival on the same weights and gradients, with leanstep's default settings."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

import leanstep
from leanstep import _native
from leanstep._torch import multiplies_natively
from support import peers
from support.runs import in_train_mode
from support.shapes import ROBERTA_BASE, SMOL_LM, UNET
from workload import LORA, MATRICES, TWO_LAYERS, Shapes, Workload


@dataclass(frozen=True)
class Gate:
    id: str
    optimizer: str
    rival: str  # "fused" for torch's, "bitsandbytes", "oracle" for the package that it follows, or "module:class"
    cpu: float | None
    cuda: float | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for both
    own_options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    shapes: Shapes = ROBERTA_BASE
    gradients: dict[str, float] = field(default_factory=dict)  # see Workload
    avx512: float | None = None  # the gate on a processor that has it, in place of `cpu`
    rounds: int = 21


# The shares that bench/real_gradients.py finds early in a fine-tune, when they are largest.
LIKE_TRAINING = {"stretched": 0.1, "dead": 0.25}

GATES = (
    Gate("adamw-vs-torch", "AdamW", "fused", cpu=1.4, cuda=1.5, avx512=1.6),
    Gate("adamw-stretched-vs-torch", "AdamW", "fused", None, gradients={"stretched": 1}),
    Gate("adamw-like-training-vs-torch", "AdamW", "fused", None, gradients=LIKE_TRAINING),
    Gate(
        "adamw-llama-vs-torch",
        "AdamW",
        "fused",
        1.0,
        1.2,
        dtype=torch.bfloat16,
        shapes=SMOL_LM,
        gradients=LIKE_TRAINING,
    ),
    Gate(
        "adamw-unet-vs-torch",
        "AdamW",
        "fused",
        1.0,
        1.2,
        dtype=torch.bfloat16,
        shapes=UNET,
        gradients=LIKE_TRAINING,
        rounds=7,
    ),
    Gate("adamw-vs-bitsandbytes", "AdamW", "bitsandbytes", cpu=20, cuda=1.0, rounds=5),
    Gate("adamw-vs-torchao", "AdamW", "torchao.optim:AdamW8bit", None, cuda=1.0),
    Gate("adamw-vs-flashoptim", "AdamW", "flashoptim:FlashAdamW", None, cuda=1.0, dtype=torch.bfloat16),
    Gate("adamw-4bit-vs-torch", "AdamW", "fused", None, own_options={"state_bits": 4}),
    Gate("adamw-bf16-vs-torch", "AdamW", "fused", cpu=1.0, cuda=1.2, avx512=1.35, dtype=torch.bfloat16),
    Gate("adamw-bf16-master24-vs-torch", "AdamW", "fused", None, dtype=torch.bfloat16, own_options={"master_bits": 24}),
    Gate("adamw-fp16-vs-torch", "AdamW", "fused", None, dtype=torch.float16),
    Gate("adamw-clipping-vs-torch-unclipped", "AdamW", "fused", None, own_options={"max_grad_norm": 1.0}),
    Gate("adamw-lora-vs-torch", "AdamW", "fused", cpu=1.3, shapes=LORA, rounds=101),
    Gate("sgd-momentum-vs-torch", "SGD", "fused", cpu=1.0, cuda=1.0, options={"momentum": 0.9}),
    Gate("sgd-vs-torch", "SGD", "fused", None),  # no state: both move the same bytes
    Gate("lion-vs-lion-pytorch", "Lion", "oracle", cpu=4, cuda=1.0, rounds=9),
    Gate("lamb-vs-timm", "LAMB", "oracle", cpu=6, cuda=1.0, rounds=9),
    Gate("adafactor-vs-transformers", "Adafactor", "oracle", cpu=5, cuda=1.0, rounds=9),
    Gate("prodigy-vs-prodigyopt", "Prodigy", "oracle", cpu=5, cuda=1.0, rounds=9),
    Gate("prodigy-slice11-vs-prodigyopt", "Prodigy", "oracle", None, options={"slice_p": 11}, rounds=5),
    Gate("schedule-free-vs-schedulefree", "AdamWScheduleFree", "oracle", cpu=4, cuda=1.0, rounds=9),
    Gate("came-vs-came-pytorch", "CAME", "oracle", cpu=5, cuda=1.0, options={"lr": 2e-5}, rounds=9),
    Gate("muon-without-products-vs-torch", "Muon", "oracle", None, options={"ns_steps": 0}, shapes=MATRICES, rounds=9),
    Gate("adamw-cautious-vs-torch-plain", "AdamW", "fused", None, own_options={"cautious": True}),
)

SHORT_SHAPES = {ROBERTA_BASE: TWO_LAYERS, SMOL_LM: SMOL_LM[1:37], UNET: UNET[::37]}


def rival_class(gate: Gate, device: torch.device) -> Callable[..., torch.optim.Optimizer]:
    if ":" in gate.rival:
        module, name = gate.rival.split(":")
        return getattr(pytest.importorskip(module), name) if device.type == "cuda" else pytest.skip("a rival on GPUs")
    if gate.rival == "fused":
        return functools.partial(getattr(torch.optim, gate.optimizer), fused=True)
    if gate.rival == "bitsandbytes":
        return peers.bitsandbytes(gate.optimizer) or pytest.skip("bitsandbytes is not installed")
    return peers.require_oracle(gate.optimizer)


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.id)
def test_step(gate: Gate, device: torch.device, short: bool, race: Callable[..., None]) -> None:
    rival = rival_class(gate, device)
    # A rival that is not fused spends its time on temporaries, which a smaller model would let it reuse.
    shapes = SHORT_SHAPES.get(gate.shapes, gate.shapes) if short and gate.rival == "fused" else gate.shapes
    work = Workload(shapes, gate.dtype, device, **gate.gradients)
    ours = work.warm_up(getattr(leanstep, gate.optimizer)(work.params, **gate.options, **gate.own_options))
    # torch's fp16 step turns its weights to NaN, which would send ours down another path.
    theirs = rival(
        (Workload(shapes, gate.dtype, device) if gate.dtype == torch.float16 else work).params, **gate.options
    )
    wide = device.type == "cpu" and _native.cpu_instruction_set() == "avx512"
    race(ours.step, in_train_mode(theirs).step, (wide and gate.avx512) or getattr(gate, device.type), gate.rounds)
    assert not ours.health()


@pytest.mark.parametrize("ns_bits", [None, 16])
def test_muon_vs_torch(ns_bits: int | None, device: torch.device, race: Callable[..., None]) -> None:
    """Two layers on a CPU. Without bf16 instructions they are narrow too, or torch's step would take minutes."""
    shapes = MATRICES if device.type == "cuda" else MATRICES[:12]
    if not multiplies_natively(device, torch.bfloat16):
        shapes = tuple((rows // 6, columns // 6) for rows, columns in shapes)
    elif ns_bits:
        pytest.skip("16 is the default here")
    rival = peers.require_oracle("Muon")
    work = Workload(shapes, torch.float32, device)
    ours = work.warm_up(leanstep.Muon(work.params, ns_bits=ns_bits), steps=2)
    race(ours.step, rival(work.params).step, None if ns_bits else 1.1 if device.type == "cpu" else 1.0, 9)
    assert not ours.health()


def test_adamw_vs_deepspeed(
    device: torch.device, short: bool, race: Callable[..., None], monkeypatch: pytest.MonkeyPatch
) -> None:
    """ZeRO-Offload steps one flat fp32 buffer with DeepSpeedCPUAdam. DeepSpeed compiles that at its first use."""
    if short or device.type != "cpu":
        pytest.skip("a rival on the CPU, which takes too long to compile for the short form")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    rival = pytest.importorskip("deepspeed.ops.adam").DeepSpeedCPUAdam
    work = Workload([(sum(map(math.prod, ROBERTA_BASE)),)], torch.float32, device)
    ours = work.warm_up(leanstep.AdamW(work.params, weight_decay=0.01))
    race(ours.step, rival(work.params, weight_decay=0.01).step, 1.5, 21)
    assert not ours.health()


def test_audit(device: torch.device, short: bool, race: Callable[..., None]) -> None:
    """An audit may add 5% to a step on the CPU. On a GPU its cost is launches, which have not been measured."""
    work = Workload(TWO_LAYERS if short else ROBERTA_BASE, torch.float32, device)
    audited, plain = (work.warm_up(leanstep.AdamW(work.params)) for _ in range(2))
    audit = leanstep.Audit(audited)
    race(audited.step, plain.step, 1 / 1.05 if device.type == "cpu" else None, 151)
    assert audit.report().within_limits
