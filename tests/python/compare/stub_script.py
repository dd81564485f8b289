"""Stands in for a Trainer script: writes the same files, from a formula, without importing torch."""

import argparse
import json
import math
import os
import random
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--logging_steps", type=int, default=1)
parser.add_argument("--speed", type=float, default=100)
parser.add_argument("--offset", type=float, default=0)
parser.add_argument("--tag", default="")
parser.add_argument("--fault")
parser.add_argument("--fault_seed", type=int)
args = parser.parse_args()

with open("calls.txt", "a") as calls:
    print(json.dumps([args.tag, args.seed]), file=calls)
print("training", args.tag)
fault = args.fault if args.fault_seed in (None, args.seed) and not Path("mended").exists() else None
if fault == "raise":
    raise MemoryError("no room for the batch")
if fault == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "interrupt":
    Path("pid").write_text(str(os.getpid()))
    (args.output_dir / "checkpoint-5").mkdir()
    os.kill(os.getppid(), signal.SIGTERM)
if fault in ("hang", "interrupt"):
    time.sleep(60)
if fault == "silent" or any(args.output_dir.iterdir()):
    sys.exit(0)

# The loss depends on the step, much on the seed, and a little on chance.
steps = 160 // args.accumulate
chance = random.Random(str([args.seed, args.tag, args.offset, args.speed]))
level = args.offset + 0.1 * (args.seed % 10) + chance.gauss(0, 1e-3)
losses = [level + 10 / (step + 4) for step in range(1, steps + 1)]
every = args.logging_steps
history = [
    {"step": step, "loss": sum(losses[step - every : step]) / every, "grad_norm": 1.0, "learning_rate": 1 - step / 200}
    for step in range(every, steps + 1, every)
]
spoilt = {
    "nan": {"loss": math.nan},
    "hidden_nan": {"loss": 0.0, "grad_norm": math.nan},
    "rise": {"loss": 1e6},
    "nan_norm": {"grad_norm": math.nan},
}
for entry in history[20:]:
    entry.update(spoilt.get(fault, {}))
if fault == "overflow":
    history[0]["grad_norm"] = history[-1]["grad_norm"] = math.inf
results = {
    "train_samples_per_second": args.speed + chance.gauss(0, 1),
    "train_loss": sum(losses) / steps,
    "eval_loss": math.nan if fault == "nan_eval" else losses[-1],
    "train_samples": 640,
    "optimizer_step_ms": 2 + chance.random(),
    "state_bytes_per_parameter": 8,
}
(args.output_dir / "all_results.json").write_text(json.dumps(results)[: 20 if fault == "cut" else None])
state = {"global_step": steps, "epoch": 2.0, "log_history": history}
(args.output_dir / "trainer_state.json").write_text(json.dumps(state))
