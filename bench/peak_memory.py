"""The memory of a process that trains roberta-base, for several optimizers. Linux only; needs transformers.

Usage: python bench/peak_memory.py [NAME ...]

Each setting runs in a process of its own, with random weights and one short sequence, so that activations hardly count.
Figures are bytes a parameter above what the process held before it built the model: resident memory on a CPU, and what
torch has allocated on a GPU. "Between steps" is taken when backward has ended, and so includes the gradients.
"""

import ctypes
import importlib.util
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import leanstep


class Setting(NamedTuple):
    build: Callable[[Any], torch.optim.Optimizer]
    dtype: torch.dtype = torch.float32
    in_backward: bool = False


def bitsandbytes(params: Any) -> torch.optim.Optimizer:
    return importlib.import_module("bitsandbytes").optim.AdamW8bit(params)


def four_bits(params: Any) -> torch.optim.Optimizer:
    return leanstep.AdamW(params, state_bits=4)


SETTINGS = {
    "torch": Setting(lambda params: torch.optim.AdamW(params, fused=True)),
    "bitsandbytes": Setting(bitsandbytes),
    "8-bit": Setting(leanstep.AdamW),
    "4-bit": Setting(four_bits),
    "bf16-8-bit": Setting(leanstep.AdamW, torch.bfloat16),
    "bf16-4-bit-backward": Setting(four_bits, torch.bfloat16, in_backward=True),
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def held(peak: bool = False) -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    found = re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def train(setting: Setting, **sizes: int) -> tuple[int, int]:
    """Returns the number of parameters, and the memory between steps."""
    import transformers

    config = transformers.RobertaConfig(max_position_embeddings=514, type_vocab_size=1, **sizes)
    with DEVICE:
        model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=setting.dtype)
    optimizer = setting.build(model.parameters())
    if setting.in_backward:
        leanstep.step_in_backward(optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(3, 11, device=DEVICE)[None]).logits.sum().backward()
        between = held()
        optimizer.step()
    return model.num_parameters(), between


def measure(name: str) -> None:
    train(SETTINGS[name], vocab_size=100, hidden_size=96, intermediate_size=96, num_hidden_layers=1)  # loads the code
    before = held()
    parameters, between = train(SETTINGS[name], vocab_size=50265)
    peak = held(peak=True)
    print(f"{name:22} {(between - before) / parameters:13.2f} {(peak - before) / parameters:7.2f} {peak / 1e6:15,.0f}")


def main(names: list[str]) -> None:
    if unknown := set(names) - SETTINGS.keys():
        sys.exit(f"there is no setting {min(unknown)}: choose from {', '.join(SETTINGS)}")
    if len(names) == 1:
        return measure(names[0])
    print(f"{'on ' + DEVICE.type:22} between steps    peak  whole peak, MB", flush=True)
    for name in names or SETTINGS:
        if name != "bitsandbytes" or importlib.util.find_spec(name):
            subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
