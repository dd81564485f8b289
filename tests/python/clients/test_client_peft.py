"""Trainer with PEFT's LoRA, on a frozen bf16 model."""

import pytest
import torch

import leanstep
from support.runs import assert_identical, code_bytes

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def test_lora_learns_and_resumes(case, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    counting = [(start + torch.arange(8)) % 32 for start in range(32)]

    def train(name, checkpoint=None):
        torch.manual_seed(0)
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, initializer_range=0.1, **sizes))
        model = peft.get_peft_model(base.bfloat16(), peft.LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"))
        frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
        options = dict(case.options)
        args = transformers.TrainingArguments(
            tmp_path / name,
            learning_rate=options.pop("lr"),
            weight_decay=options.pop("weight_decay"),
            max_steps=12,
            save_steps=6,
            logging_steps=1,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            args,
            train_dataset=[{"input_ids": row, "labels": row} for row in counting],
            optimizer_cls_and_kwargs=leanstep.hf.optimizer(args, case.optimizer, **options),
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        assert_identical({name: p for name, p in model.named_parameters() if not p.requires_grad}, frozen)
        return trainer

    whole = train("whole")
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])
    opt = whole.optimizer.optimizer
    assert type(opt) is getattr(leanstep, case.optimizer)
    assert set(opt.state) == {p for p in whole.model.parameters() if p.requires_grad}
    for name, p in whole.model.named_parameters():
        if "q_proj.lora" in name:  # both A, and B with its narrow rows
            assert code_bytes(opt, p) == case.state_bytes

    resumed = train("resumed", tmp_path / "whole" / "checkpoint-6")
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
