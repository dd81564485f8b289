"""Lightning, which steps through a closure, clips under mixed precision, and moves the state when it resumes."""

import pytest
import torch

from support.runs import assert_identical, noise, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
INPUTS = noise((32, 128), 0)


@pytest.fixture
def fit(case, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
            self.losses = []

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.net(batch), batch[:, :1])
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            opt = case.build(self.parameters())
            return [opt], [{"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(opt, 30), "interval": "step"}]

    def fit(epochs, checkpoint=None, loss_scale=None):
        scaler = loss_scale and torch.amp.GradScaler("cpu", init_scale=loss_scale)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            # Without an environment it looks for a cluster.
            plugins=[LightningEnvironment(), MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler)],
            gradient_clip_val=1.0,
            max_epochs=epochs,
            default_root_dir=tmp_path,
            **quiet,
        )
        trainer.fit(Regression(), torch.utils.data.DataLoader(INPUTS, batch_size=16), ckpt_path=checkpoint)
        return trainer

    return fit


def test_lightning_learns_and_resumes(fit, tmp_path):
    whole = fit(10)
    losses = whole.lightning_module.losses
    assert sum(losses[-2:]) < 0.7 * sum(losses[:2])

    fit(5).save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(10, tmp_path / "half.ckpt")
    assert resumed.lightning_module.losses == losses[10:]
    assert_identical(snapshot(resumed.optimizers[0]), snapshot(whole.optimizers[0]))


def test_clipping_under_a_loss_scale_unscales_once(fit):
    """Clipping scaled gradients, or dividing by the scale twice, would make the moments depend on the scale."""
    moments = []
    for loss_scale in (64.0, 1024.0):
        (opt,) = fit(1, loss_scale=loss_scale).optimizers
        moments.append(opt.moments(opt.param_groups[0]["params"][-1]))
    assert all(moment.abs().sum() > 0 for moment in moments[0].values())
    torch.testing.assert_close(*moments, rtol=0.02, atol=0)
