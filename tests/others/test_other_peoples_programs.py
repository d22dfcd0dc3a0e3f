import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest
from support import script, torchrun, watch

pytestmark = pytest.mark.slow

VIRTUAL = ["--strict", "--virtual-gpus", "2"]
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def without_devcheck(*command):
    return subprocess.check_output(command, text=True, env={**os.environ, **NO_GPUS}, stderr=subprocess.DEVNULL)


def test_real_models_train_to_the_same_losses_as_without_devcheck():
    command = [*torchrun(), str(Path(__file__).with_name("real_models.py"))]
    done = watch(*command, options=VIRTUAL, timeout=600)
    done.assert_clean()
    watched, plain = (json.loads(output.splitlines()[-1]) for output in (done.stdout, without_devcheck(*command)))
    assert len(plain) == 12 and watched == plain


def test_accelerates_own_test_script_passes():
    folder = Path(importlib.util.find_spec("accelerate").origin).parent
    done = watch(
        *torchrun(), folder / "test_utils/scripts/test_script.py", options=["--virtual-gpus", "2"], timeout=600
    )
    assert done.status == 0 and not [each for each in done.findings if each["severity"] == "error"], done.stderr
    assert "Training integration test" in done.stdout


def test_the_rank_that_stops_a_transformers_trainer_is_not_the_one_that_goes_on():
    script("""
        import transformers as t
        class Stop(t.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= state.is_world_process_zero and state.global_step == 2
        data = [{"input_ids": torch.tensor([at]), "labels": at % 2} for at in range(16)]
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        options = t.TrainingArguments("out", per_device_train_batch_size=2, eval_strategy="epoch")
        model = t.BertForSequenceClassification(t.BertConfig(**sizes))
        t.Trainer(model, options, train_dataset=data, eval_dataset=data, callbacks=[Stop()]).train()
    """)
    done = watch(*torchrun(), "train.py", options=VIRTUAL)
    assert done.findings[0]["summary"] == "rank 1 runs another training step, and rank 0 never does"


def test_lightnings_demos_train_to_the_same_weights_as_without_devcheck():
    script("""
        import lightning as L
        from lightning.pytorch import demos
        from lightning.pytorch.demos import boring_classes as boring
        class Words(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = demos.Transformer(vocab_size=20, ninp=8, nhid=8, dropout=0.0)
            def training_step(self, batch):
                return nn.functional.nll_loss(self.model(batch, batch), batch.view(-1))
            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.randint(20, (16, 5)), batch_size=4)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        for make in (boring.BoringModel, boring.DemoModel, boring.ManualOptimBoringModel, Words):
            L.seed_everything(0, verbose=False)
            model = make()
            quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            trainer = L.Trainer(devices=2, strategy="ddp", max_epochs=2, **quiet)
            trainer.fit(model, datamodule=None if make is Words else boring.BoringDataModule())
            trainer.print([parameter.sum().item() for parameter in model.parameters()])
    """)
    done = watch("python", "train.py", options=VIRTUAL)
    done.assert_clean()
    assert done.stdout.count("\n") == 4 and done.stdout == without_devcheck("python", "train.py")
