"""Losses for Trainer's `compute_loss_func`, and the score of predicted tokens.

Each loss is computed in float32 and divided by the number of targets in the whole optimizer step. Left to the models,
accumulation changes the loss: Trainer expects any model that takes **kwargs to divide so, and many do not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import EvalPrediction

IGNORED = -100  # Trainer's label for a position that is no target


def cross_entropy(smoothing: float, *, next_token: bool = False) -> Callable[..., Tensor]:
    """With ``next_token``, each position predicts the label of the one after it."""

    def loss(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        targets = (_next(labels) if next_token else labels).flatten()
        logits = outputs.logits.float().flatten(0, -2)
        total = functional.cross_entropy(
            logits, targets, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing
        )
        return total / ((targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch)

    return loss


def binary_cross_entropy(outputs: Any, labels: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
    total = functional.binary_cross_entropy_with_logits(outputs.logits.float(), labels.float(), reduction="sum")
    return total / (labels.numel() if num_items_in_batch is None else num_items_in_batch)


def _next(labels: Tensor) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def count_right_tokens(*, next_token: bool = False) -> Callable[[Any, Tensor], Tensor]:
    """Reduces a batch's logits, which are too large to keep, to (right, all) for each example."""

    def count(outputs: Any, labels: Tensor) -> Tensor:
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        targets = _next(labels) if next_token else labels
        return torch.stack([(logits.argmax(-1) == targets).sum(1), (targets != IGNORED).sum(1)], dim=1)

    return count


def token_accuracy(prediction: EvalPrediction) -> dict[str, float]:
    right, total = torch.as_tensor(prediction.predictions).sum(0).tolist()
    return {"token_accuracy": right / total}


def commonest_token_accuracy(training: Tensor, held_out: Tensor) -> float | None:
    """The token accuracy of always answering the commonest training token."""
    if not held_out.numel():
        return None
    return float((held_out == training.flatten().bincount().argmax()).double().mean())
