"""Our Lightning strategy against Lightning's own."""

import warnings

import pytest
import torch
from support.small_models import emulated, mlp, rows
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ipu_kit as ik

lightning = pytest.importorskip("lightning")
import torchmetrics  # noqa: E402
from torchmetrics.functional import accuracy  # noqa: E402

from ipu_kit.lightning import Strategy  # noqa: E402


class Classifier(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.model, self.dropout = mlp(), nn.Dropout(dropout)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.F1Score("multiclass", num_classes=3, average="macro")]
        )
        self.correct, self.penalty = [], 0.1

    def forward(self, x):
        return self.model(self.dropout(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)
        loss = (
            nn.functional.cross_entropy(scores, y)
            + self.penalty * self.current_epoch * scores.square().mean()
        )
        self.log("loss", loss, on_epoch=True)
        self.log("percent", 100 * self.train_accuracy(scores, y), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)
        self.scores.update(scores, y)
        self.correct.append((scores.argmax(1) == y).sum())
        logged = {"val_loss": nn.functional.cross_entropy(scores, y), "val_mean": scores.max(1).values.mean()}
        self.log_dict({**logged, "val_accuracy": accuracy(scores, y, task="multiclass", num_classes=3)})

    def on_validation_epoch_end(self):
        self.log_dict({**self.scores.compute(), "correct": sum(self.correct).float()})
        self.scores.reset()
        self.correct = []

    def test_step(self, batch):
        self.train_accuracy.update(self(batch[0]), batch[1])
        self.log("test_accuracy", self.train_accuracy)

    def predict_step(self, batch):
        scores = self(batch[0])
        return {"scores": scores, "turned": scores.t()}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), "interval": "step"}
        ]


class History(lightning.Callback):
    def __init__(self, kill_at=None):
        self.lines, self.kill_at = [], kill_at

    def on_train_epoch_end(self, trainer, module):
        self.lines.append({name: value.item() for name, value in trainer.callback_metrics.items()})

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.kill_at:
            raise ZeroDivisionError


def loader(count):
    return DataLoader(TensorDataset(*rows(count, seed=count)), batch_size=4)


def trainer(folder, strategy=None, history=None, **changes):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        **{"max_epochs": 3, "gradient_clip_val": 0.5, "default_root_dir": folder, **quiet, **changes},
        callbacks=[history or History()],
        **({"strategy": Strategy(strategy)} if strategy else {"accelerator": "cpu"}),
    )


PIPELINE = {"enable_pipelining": True, "scopes": {"model.blocks.1": {"ipu": 1}}}


@pytest.mark.parametrize(
    ("options", "accumulation"), [({}, 1), (PIPELINE, 3), ({**PIPELINE, "micro_batch_size": 2}, 2)]
)
def test_every_stage_gives_what_lightning_does(options, accumulation, tmp_path):
    def run(strategy):
        module, history = Classifier(), History()
        fitter = trainer(tmp_path, strategy, history, accumulate_grad_batches=accumulation)
        fitter.fit(module, loader(19), loader(7))
        later = [stage(module, loader(6), verbose=False) for stage in (fitter.validate, fitter.test)]
        return history.lines, later, fitter.predict(module, loader(5)), module.state_dict()

    with warnings.catch_warnings():
        warnings.simplefilter("error", ik.IpuKitWarning)
        torch.testing.assert_close(run(emulated(**options)), run(None), atol=1e-4, rtol=0)


def test_a_killed_run_resumes_exactly(tmp_path):
    whole, resumed, strategy = Classifier(0.3), Classifier(0.3), emulated(random_seed=1)
    trainer(tmp_path / "whole", strategy).fit(whole, loader(12))
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path / "killed", strategy, History(kill_at=8)).fit(Classifier(0.3), loader(12))
    (checkpoint,) = (tmp_path / "killed").rglob("*.ckpt")
    trainer(tmp_path / "killed", strategy).fit(resumed, loader(12), ckpt_path=checkpoint)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda module: setattr(module, "penalty", 0.2), "self.penalty = 0.1"),
        (lambda module: setattr(module.dropout, "p", 0.2), "self.dropout.p = 0.1"),
        (lambda module: module.dropout.eval(), "self.dropout.training = True"),
        (lambda module: module.hparams.update(scale=2), "self.hparams.scale = 1"),
        (lambda module: module.gain.mul_(2), "self.gain, which"),
        (lambda module: setattr(module, "shift", torch.ones(3)), "self.shift, which"),
    ],
)
def test_a_setting_that_was_compiled_in_may_not_change(change, text, tmp_path):
    class Annealed(Classifier):
        on_train_epoch_end = change

        def forward(self, x):
            return super().forward(x) * self.hparams.scale * self.gain + self.shift

    module = Annealed(0.1)
    module.hparams.scale, module.shift = 1, torch.zeros(3)
    module.register_buffer("gain", torch.ones(()))
    with pytest.raises(ik.ConfigError, match=text):
        trainer(tmp_path, emulated()).fit(module, loader(4))


@pytest.mark.parametrize("name", ["penalty", "tensor", "buffer"])
def test_a_total_in_an_attribute_is_an_error(name, tmp_path):
    class Counting(Classifier):
        def validation_step(self, batch):
            setattr(self, name, getattr(self, name) + self(batch[0]).sum() * 0)

    module = Counting()
    module.tensor = torch.zeros(())
    module.register_buffer("buffer", torch.zeros(()))
    with pytest.raises(ik.ModelError, match=rf"updates self\.{name}"):
        trainer(tmp_path, emulated()).validate(module, loader(4))


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
def test_items_and_what_a_step_keeps_are_lightnings(tmp_path):
    class Keeping(Classifier):
        def training_step(self, batch):
            loss = self(batch[0]).square().sum(1).mean(dim=0)
            self.log("loss", loss.item(), on_epoch=True)
            self.kept.setdefault("losses", []).append(loss.item())
            self.last = self(batch[0]).detach()
            self.level.lerp_(self.last.mean(), 0.5)
            return loss

    def run(strategy):
        module, history = Keeping(), History()
        module.kept = {}
        module.register_buffer("level", torch.zeros(()))
        trainer(tmp_path, strategy, history).fit(module, loader(7))
        assert [type(loss) for loss in module.kept["losses"]] == [float] * 6
        return history.lines, module.kept, module.last, module.level

    torch.testing.assert_close(run(emulated()), run(None), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}])
def test_a_sum_over_the_length_of_a_short_batch(options, tmp_path):
    class Dividing(Classifier):
        def training_step(self, batch):
            loss = self(batch[0]).square().sum() / len(batch[0])
            self.log("zero_at_first", self.current_epoch * loss.item())
            return loss

    def run(strategy):
        module, history = Dividing(), History()
        trainer(tmp_path, strategy, history, gradient_clip_val=None).fit(module, loader(7))
        return history.lines, module.state_dict()

    torch.testing.assert_close(run(emulated(**options)), run(None), atol=1e-4, rtol=0)


class TwoMeans(Classifier):
    def training_step(self, batch):
        scores = self(batch[0])
        return nn.functional.cross_entropy(scores, batch[1]) + nn.functional.cross_entropy(-scores, batch[2])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_validation_epoch_end(self):
        pass


def two_labels(ignored):
    x, y = rows(11)
    return DataLoader(TensorDataset(x, y, y.index_fill(0, torch.tensor(ignored), -100)), batch_size=4)


@pytest.mark.parametrize(("stage", "name"), [("fit", "loss"), ("validate", "val_loss")])
def test_cutting_a_later_batch_with_uneven_targets_draws_a_warning(stage, name, tmp_path):
    module = TwoMeans()
    for parameter in module.parameters():  # Every row has the same loss, so the values alone show nothing.
        nn.init.zeros_(parameter)
    fitter = trainer(tmp_path, emulated(micro_batch_size=2), max_epochs=1)
    with pytest.warns(ik.IpuKitWarning, match=f"cut into micro-batches of 2, which changes '{name}'"):
        getattr(fitter, stage)(module, two_labels([4]))


@pytest.mark.parametrize(("options", "ignored"), [({}, [4]), ({"micro_batch_size": 2}, [4, 6])])
def test_two_means_are_exact_where_no_warning_is_drawn(options, ignored, tmp_path):
    ours, stock = TwoMeans(), TwoMeans()
    trainer(tmp_path).fit(stock, two_labels(ignored))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ik.IpuKitWarning)
        trainer(tmp_path, emulated(**options)).fit(ours, two_labels(ignored))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)


def test_unfrozen_parameters_are_trained(tmp_path):
    class Unfreezing(Classifier):
        def on_train_epoch_start(self):
            self.model.blocks.requires_grad_(self.current_epoch > 0)

    ours, stock = Unfreezing(), Unfreezing()
    trainer(tmp_path).fit(stock, loader(8), loader(4))
    with pytest.warns(ik.IpuKitWarning, match="compiled again"):
        trainer(tmp_path, emulated()).fit(ours, loader(8), loader(4))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-4, rtol=0)


def test_an_edit_through_data_draws_a_warning(tmp_path):
    class Clamping(Classifier):
        def on_train_batch_end(self, *_):
            next(self.parameters()).data.clamp_(-0.01, 0.01)

    with pytest.warns(ik.IpuKitWarning, match="weights were changed"):
        trainer(tmp_path, emulated(), max_epochs=1).fit(Clamping(), loader(4))


def test_padding_that_changes_the_loss_draws_a_warning(tmp_path):
    class Contrastive(Classifier):
        def training_step(self, batch):
            self.log_dict({"peak_score": self(batch[0]).softmax(0).max()})
            return self(batch[0]).softmax(0).square().mean()

    with pytest.warns(ik.IpuKitWarning, match="copies of its rows, which changes 'loss'.{2,5}'peak_score'"):
        trainer(tmp_path, emulated(), max_epochs=1).fit(Contrastive(), loader(7))


def test_what_cannot_be_honoured_is_an_error(tmp_path):
    with pytest.raises(ik.ConfigError, match=r"(?s)precision.*by value"):
        trainer(tmp_path, emulated(), precision="bf16-mixed", gradient_clip_algorithm="value").fit(
            Classifier(), loader(4)
        )
