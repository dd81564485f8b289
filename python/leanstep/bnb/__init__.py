"""bitsandbytes' optimizers and embeddings, on leanstep: ``import leanstep.bnb as bnb``. See docs/bitsandbytes.md."""

from leanstep.bnb import nn, optim

__all__ = ["nn", "optim"]
