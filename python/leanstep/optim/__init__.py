"""The optimizer classes. Trainer's names, ``leanstep doctor`` and the package's own names all follow ``OPTIMIZERS``."""

from leanstep.optim import keywords
from leanstep.optim.adafactor import Adafactor
from leanstep.optim.adam import Adam, AdamW
from leanstep.optim.ademamix import AdEMAMix
from leanstep.optim.base import Optimizer
from leanstep.optim.came import CAME
from leanstep.optim.lamb import LAMB
from leanstep.optim.lion import Lion
from leanstep.optim.muon import Muon
from leanstep.optim.prodigy import Prodigy
from leanstep.optim.rmsprop import Adagrad, RMSprop
from leanstep.optim.schedule_free import AdamWScheduleFree
from leanstep.optim.sgd import LARS, SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {
    cls.__name__.lower(): cls
    for cls in (
        *(Adam, AdamW, SGD, RMSprop, Adagrad, Lion, AdEMAMix, LAMB, LARS, Adafactor),
        *(Muon, Prodigy, AdamWScheduleFree, CAME),
    )
}
for _cls in OPTIMIZERS.values():
    keywords.show_common_keywords(_cls)

__all__ = [
    "CAME",
    "LAMB",
    "LARS",
    "OPTIMIZERS",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Lion",
    "Muon",
    "Optimizer",
    "Prodigy",
    "RMSprop",
]
