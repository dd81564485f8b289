"""What to train for. A task is a module here with `prepare(settings) -> Job`, and an entry in `TASKS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Task(NamedTuple):
    """A task's defaults, and the flags that only some tasks take."""

    model: str
    text_column: str
    label_column: str
    flags: set[str]
    needs_data: bool


_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {
    "classification": Task(_ENCODER, "text", "label", {"label_column", "label_smoothing_factor"}, False),
    "multi_label": Task(_ENCODER, "text", "labels", {"label_column", "label_columns"}, True),
    "seq2seq": Task(
        "google-t5/t5-small", "source", "target", {"label_column", "label_smoothing_factor", "source_prefix"}, True
    ),
    "causal_lm": Task(
        "distilbert/distilgpt2", "text", "", {"label_smoothing_factor", "from_scratch", "config_overrides"}, False
    ),
}


@dataclass(frozen=True)
class Job:
    """Everything about a run that depends on the task. The examples are tokenized and not padded."""

    model: Any
    tokenizer: Any
    training: list[dict[str, Any]]
    held_out: list[dict[str, Any]]
    collator: Callable[[list[dict[str, Any]]], Any]
    loss: Callable[..., Any]  # Trainer's compute_loss_func
    compute_metrics: Callable[[Any], dict[str, float]]
    score: str  # the metric to show
    baseline: float | None  # that metric for a model that ignores the text
    reduce_logits: Callable[[Any, Any], Any] | None = None  # what to keep of each held-out batch, if not all logits
