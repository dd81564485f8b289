"""Checks the sm_80 machine code of every CUDA kernel against a budget. It needs no GPU, and is deterministic.

Usage: python bench/kernel_budget.py LIBRARY
"""

import re
import sys
from pathlib import Path

import sass

VALUES_PER_LANE = 8
# In the order of leanstep::Format.
FORMATS = ("-", "fp32", "square8", "square16", "ratio8", "signed8", "signed16", "square4", "ratio4", "signed4")
STREAMING = ("Apply", "Measure", "Scan", "FactorTiles")

# Instructions an element: (ordinary block, block with a stretched range). At 75, an A100 or H100 still issues them
# faster than it can move AdamW's 16 bytes.
BUDGETS = {
    "Apply Adam ratio8 square8 - Float32": (65, 80),
    "Apply Adam ratio8 square8 - Half": (75, 90),
}


def default_budget(label: str) -> tuple[int, int]:
    """For other kernels: an allowance for the weights, and one for each quantized moment."""
    quantized = len(re.findall(r"(?:square|ratio|signed)\d+", label))
    ordinary = (40 if label.endswith("Float32") else 50) + 25 * quantized + (25 if "Adafactor" in label else 0)
    return ordinary, ordinary + 25


def label_of(name: str) -> str:
    name = re.sub(r"\(leanstep::Format\)(\d)", lambda match: FORMATS[int(match[1])], name.partition("kernel<")[2])
    name = re.sub(r"\(leanstep::cuda::Batch\)|leanstep::|Formats|Update|Weights|Rule", "", name)
    return " ".join(re.findall(r"[\w-]+", name))


def faults_of(label: str, kernel: sass.Kernel) -> tuple[str, list[str]]:
    """The kernel's line of the table, and what is over budget."""
    faults = []
    # Prepare runs once a tensor, on one thread, and its float64 library calls may use the stack.
    if not label.startswith("Prepare") and (kernel.stack_bytes or kernel.count("LDL", "STL")):
        faults.append("spills to local memory")
    if kernel.count("BAR") or kernel.shared_bytes:
        faults.append("has a barrier or shared memory")
    line = f"{label:52} {kernel.registers:9}"
    if not label.startswith(STREAMING):
        return line, faults

    loop = kernel.hot_loop()
    counts = len(loop) / VALUES_PER_LANE, len(kernel.hot_loop(sass.RARE | sass.OTHER_WEIGHTS)) / VALUES_PER_LANE
    budget = BUDGETS.get(label) or default_budget(label)
    for kind, count, limit in zip(("an ordinary", "a stretched"), counts, budget, strict=True):
        if count > limit:
            faults.append(f"takes {count:.1f} instructions an element in {kind} block, over {limit}")
    # This also shows that the loop that was counted is the one that does the work.
    wide_loads = sum(i.opcode.startswith("LDG") and ".128" in i.opcode for i in loop)
    needed = (2 if label.startswith(("Apply", "Measure")) else 1) * (2 if label.endswith("Float32") else 1)
    if wide_loads < needed:
        faults.append(f"has {wide_loads} 128-bit loads in its hot loop, not {needed}")
    if label.startswith("Apply") and not any(i.opcode.startswith("STG") and ".128" in i.opcode for i in loop):
        faults.append("has no 128-bit store in its hot loop")
    line += f" {counts[0]:8.1f} / {budget[0]:<3} {counts[1]:8.1f} / {budget[1]:<3} {wide_loads:9}"
    if label.endswith("Half"):
        line += f" {len(kernel.hot_loop(sass.RARE | sass.STRETCHED_BLOCK)) / VALUES_PER_LANE:14.1f}"
    return line, faults


def main(library: str) -> int:
    kernels = {label_of(kernel.name): kernel for kernel in sass.read_kernels(Path(library), "sm_80")}
    problems = [f"{label} is not in {library}" for label in BUDGETS if label not in kernels]
    print(f"{'kernel (Half is bf16)':52} registers       ordinary      stretched 128-bit loads  fp16+residual")
    for label, kernel in sorted(kernels.items()):
        line, faults = faults_of(label, kernel)
        print(line)
        problems += [f"{label} {fault}" for fault in faults]
    print("\n".join(problems) or f"All {len(kernels)} kernels are within budget.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
