"""What the values of Trainer's `optim` mean."""

from leanstep.bnb import optim as bnb_optim
from leanstep.optim import OPTIMIZERS, Optimizer

PREFIX = "leanstep_"

_WIDTHS = {"4bit": 4, "8bit": 8, "32bit": 32}
# The words in Trainer's names that choose a library or a kind of storage, and not an algorithm.
_IMPLEMENTATIONS = {"anyprecision", "bnb", "fused", "npu", "paged", "torch", "xla", *_WIDTHS}


def own_names() -> dict[str, type[Optimizer]]:
    """`leanstep_adamw` and its siblings, each with its class."""
    return {PREFIX + name: cls for name, cls in OPTIMIZERS.items()}


def text_of(optim: object) -> str:
    """`args.optim` is a member of an enum, unless somebody has assigned a string to it."""
    return str(getattr(optim, "value", optim))


def algorithm_of(optim: str) -> str | None:
    """The key in `OPTIMIZERS` of the algorithm that a name asks for, or None if leanstep does not have it."""
    key = "".join(word for word in optim.removeprefix(PREFIX).split("_") if word not in _IMPLEMENTATIONS)
    key = "adamwschedulefree" if key == "schedulefreeadamw" else key  # Trainer's own name has the other order
    return key if key in OPTIMIZERS else None


def bits_of(optim: str) -> int | None:
    """The width of the state, if the name gives one."""
    return _WIDTHS.get(optim.rpartition("_")[2])


def bitsandbytes_class(optim: str) -> type[Optimizer] | None:
    """The class in `leanstep.bnb.optim` for a name that Trainer serves with bitsandbytes, or None for any other."""
    if optim in ("ademamix", "rmsprop_bnb"):  # the only two that do not give their width
        optim += "_32bit"
    wanted = optim.replace("_bnb", "").replace("_", "") if bits_of(optim) else None
    return next((getattr(bnb_optim, name) for name in bnb_optim.__all__ if name.lower() == wanted), None)
