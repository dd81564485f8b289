"""`leanstep finetune`: fine-tune a pretrained model with transformers' Trainer."""

from __future__ import annotations

from importlib.util import find_spec

from leanstep.cli.errors import CommandError

_EXTRA = ("transformers", "accelerate", "charset_normalizer")


def main(argv: list[str]) -> None:
    missing = [package for package in _EXTRA if find_spec(package) is None]
    if missing:
        raise CommandError(
            f"this command needs the `hf` extra (missing: {', '.join(missing)}). "
            "Install it with `pip install '.[hf]'` in leanstep's source folder"
        )

    from leanstep.cli.finetune import arguments, run

    run.finetune(arguments.parse(argv))
