"""Loader under the real Lightning and Accelerate, in one process."""

from pathlib import Path

import pytest
import torch
from support.outputs import numbered
from torch.utils.data import DataLoader

from shardencode import Loader
from shardencode.errors import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("trainers"), "webdataset", [6, 5])


@pytest.fixture(scope="module")
def epochs(output):
    loaders = [Loader(output, 3) for _ in range(3)]
    for epoch, loader in enumerate(loaders):
        loader.set_epoch(epoch)
    epochs = [[batch["n"] for batch in loader] for loader in loaders]
    assert epochs[0] != epochs[1] != epochs[2]
    return [batch for epoch in epochs for batch in epoch]


def fit(output, limit, validates, saving=None, checkpoint=None):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(3, 1), []

        def training_step(self, batch):
            self.seen.append(batch["n"])
            return self.layer(batch["v"]).mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = [lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)] if saving else []
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=saver, enable_checkpointing=bool(saver), **quiet, **limit)
    trainer.fit(model := Model(), Loader(output, 3), Loader(output, 11) if validates else None, ckpt_path=checkpoint)
    return model.seen


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}])
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
def test_lightning_gets_each_epoch_and_resumes_from_any_checkpoint(output, epochs, saving, limit, validates):
    assert fit(output, limit, validates, saving) == epochs
    steps = [step for step in (3, 4, 6) if Path(f"saved/step={step}.ckpt").exists()]
    assert len(steps) >= 2
    for step in steps:
        assert fit(output, limit, validates, checkpoint=f"saved/step={step}.ckpt") == epochs[step:], step


def test_lightning_gets_other_samples_in_epochs_that_it_cuts_short(output, epochs):
    assert fit(output, {"max_epochs": 3, "limit_train_batches": 1}, False) == epochs[::3]


def test_accelerate_gets_each_epoch_and_resumes_from_an_epochs_last_step(output, epochs):
    from accelerate import Accelerator

    def prepared():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(Loader(output, 3))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    (accelerator, loader), seen = prepared(), []
    for batch in (batch for _ in range(3) for batch in loader):
        seen.append(batch["n"])
        accelerator.save_state(f"step-{len(seen)}")
    assert seen == epochs
    for step in (3, 4):
        accelerator, loader = prepared()
        accelerator.load_state(f"step-{step}")
        assert [batch["n"] for _ in range(loader.epoch, 3) for batch in loader] == epochs[step:]
    with pytest.raises(UsageError, match="register_for_checkpointing"):
        accelerator.skip_first_batches(loader, 1)


def test_a_wrapping_dataloader_is_told_what_to_do(output):
    with pytest.raises(UsageError, match="Iterate over it in place of the DataLoader"):
        next(iter(DataLoader(Loader(output, 3), batch_size=None)))
