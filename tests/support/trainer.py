"""transformers' Trainer on a linear model, whose weight is large enough for 8-bit state."""

import pytest
import torch

from support.runs import noise


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(noise((64, 128), 0))
        self.bias = torch.nn.Parameter(torch.ones(64))

    def forward(self, x, labels):
        return {"loss": (x @ self.weight.T + self.bias - labels).square().mean()}


def make_trainer(args, spec=None, model=None, **keywords):
    from transformers import Trainer

    data = [{"x": x, "labels": x[:64]} for x in noise((64, 128), 1)]
    model = None if "model_init" in keywords else model or Regression()
    return Trainer(model, args, train_dataset=data, eval_dataset=data[:1], optimizer_cls_and_kwargs=spec, **keywords)


def train(args, spec=None, resume=None, model=None):
    """The weights after training, as one vector."""
    trainer = make_trainer(args, spec, model)
    trainer.train(resume_from_checkpoint=resume)
    return torch.cat([p.detach().cpu().flatten() for p in trainer.model.parameters()])


def sweep(args, trials, spec=None):
    """Runs `Trainer.hyperparameter_search` over these changes to the arguments, and returns each trial's optimizer."""
    pytest.importorskip("optuna")
    trainer, used = make_trainer(args, spec, model_init=lambda: Regression()), []

    def objective(metrics):
        used.append(trainer.optimizer.optimizer)
        return metrics["eval_loss"]

    trainer.hyperparameter_search(lambda trial: trials[trial.number], objective, len(trials), backend="optuna")
    return used
