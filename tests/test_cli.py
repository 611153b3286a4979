"""The command, the files in configs/, and the callback in a LightningCLI of the user's own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from kit import ROOT, folder, pixels, series, write_mnist
from PIL import Image

from lightning_dataprof import Report, Stats
from lightning_dataprof.cli import main
from lightning_dataprof.observe.images import Photos

SMALL = ["--data.per_class=12", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
OWN_CODE = """
import lightning as L, torch
from lightning.pytorch.cli import LightningCLI

class Net(L.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Rows(L.LightningDataModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.rows = torch.utils.data.TensorDataset(torch.randn(32, width), torch.arange(32) % 2)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, batch_size=8)

if __name__ == "__main__":
    LightningCLI(Net, Rows)
"""


def config(name):
    return f"--config={ROOT / 'configs' / name}.yaml"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_config_is_run_here():
    here = Path(__file__).read_text()
    assert [path.stem for path in (ROOT / "configs").iterdir() if f'config("{path.stem}")' not in here] == []


def test_the_demo_then_test_and_predict_from_its_checkpoint(capsys):
    assert main(["fit", config("demo"), *SMALL]) == 0
    out = capsys.readouterr().out
    assert "train steps" in out and "waited for data" in out and "\x1b" not in out.partition("train steps")[2]
    assert re.search(r"tensorboard --logdir \S*lightning_logs\n$", out)
    (checkpoint,) = Path().glob("**/*.ckpt")
    assert (
        Stats.from_checkpoint(checkpoint)
        == Report.load("lightning_logs/version_0/dataprof/report.json").stats["default"]
    )
    assert "data/wait_ms" in series("lightning_logs/version_0")
    assert [main([run, config("demo"), *SMALL, f"--ckpt_path={checkpoint}"]) for run in ("test", "predict")] == [0, 0]
    assert main(["validate", config("demo"), *SMALL]) == 1 and "ckpt_path=" in capsys.readouterr().out


def test_an_image_folder():
    assert main(["fit", config("image_folder"), f"--data.root={folder()}", "--data.size=16", *SMALL[1:]]) == 0


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST"])
def test_a_torchvision_dataset(name):
    write_mnist("data", name=name)
    assert main(["fit", config("torchvision"), f"--data.name={name}", *SMALL[1:]]) == 0


def test_cifar(monkeypatch):
    def load(self, root, train=True, transform=None, download=False):
        vars(self).update(data=pixels(40, 32), targets=[0, 1] * 20, transform=transform, target_transform=None)

    monkeypatch.setattr("torchvision.datasets.CIFAR10.__init__", load)
    assert main(["fit", config("torchvision"), "--data.name=CIFAR10", "--model.channels=3", *SMALL[1:]]) == 0


def test_ddp():
    assert python("-m", "lightning_dataprof", "fit", config("ddp"), *SMALL).count("train steps") == 1


def test_the_broken_one_gives_the_finding_in_the_readme(capsys):
    assert main(["fit", config("broken")]) == 1
    out, err = capsys.readouterr()
    shown = re.search(r"^error\[.*", (ROOT / "README.md").read_text(), re.M)[0]
    assert shown in out and "Traceback" not in err


def test_check_suits_ci(capsys):
    assert main(["check", config("contract"), SMALL[0], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["read"]["train"] == [29, 29]
    assert main(["check", config("contract"), SMALL[0], "--data.size=32"]) == 1
    assert "not 'B 3 64 64'" in capsys.readouterr().out
    for name in ("circle/0003.jpg", "square/0007.jpg"):
        Path("data/shapes", name).write_bytes(b"")
    assert main(["check", config("contract"), SMALL[0]]) == 1
    out = capsys.readouterr().out
    assert out.count("error[") == 1 and "circle/0003.jpg" in out and "square/0007.jpg" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_of_the_users_own_saved_on_windows(encoding, capsys):
    Path("own_code.py").write_text(OWN_CODE)
    Path("own.yaml").write_text(
        "# größe\nfit:\n  model:\n    lr: 1e-3\n  data:\n    width: 5\n", encoding, newline="\r\n"
    )
    assert main(["check", "-c", "own.yaml", "--model_class=own_code.Net", "--data_class=own_code.Rows"]) == 1
    assert "layer layer (Linear) expects 4 features but gets 5" in capsys.readouterr().out


def test_the_callback_in_the_users_own_cli_round_trips():
    Path("own.py").write_text(OWN_CODE)
    options = ["--trainer.callbacks.fail_on=warning", "--trainer.callbacks.ignore=[input-scale]", *SMALL[1:]]
    options += ["--trainer.callbacks.budget=60", "--trainer.callbacks.expect={0: {shape: B 4, dtype: float32}}"]
    printed = python(
        "own.py", "fit", "--trainer.callbacks+=lightning_dataprof.DataProfiler", *options, "--print_config"
    )
    Path("printed.yaml").write_text(printed)
    assert yaml.safe_load(printed)["trainer"]["callbacks"][0]["init_args"]["fail_on"] == "warning"
    assert python("own.py", "fit", "--config=printed.yaml", "--print_config") == printed
    assert "Read 32 of 32 train" in python("own.py", "fit", "--config=printed.yaml")


def test_tune(capsys):
    assert main(["tune", config("demo"), SMALL[0], "--data.batch_size=4", "--max_workers=1"]) == 0
    assert re.search(r"DataLoader\(\.\.\., num_workers=[01]", capsys.readouterr().out)


def test_stats_on_a_folder_as_it_really_is(capsys):
    (root := Path("Fotos [größe] 1/.ipynb_checkpoints")).mkdir(parents=True)
    picture, home = Image.fromarray(pixels(1, 32)[0][:20]), root.parent
    grey, rotated = picture.convert("L"), Image.Exif()
    rotated[274] = 6
    picture.save(home / "é (1).JPG", "PNG")
    picture.convert("RGBA").save(home / "alpha.png")
    grey.convert("P").save(home / "palette.gif")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(home / "deep.png")
    picture.convert("CMYK").save(home / "print.jpeg", quality=100)
    picture.rotate(90, expand=True).save(home / "phone.jpg", exif=rotated, quality=100)
    for litter in (".DS_Store", "._x.jpg", "Thumbs.db", ".ipynb_checkpoints/x.png"):
        (home / litter).write_bytes(b"litter")
    assert {image.size for image, _ in Photos(home)} == {(32, 20)}
    assert main(["stats", str(home), "--resize", "20", "32"]) == 0
    printed = eval(capsys.readouterr().out, {"Normalize": dict})
    values = np.stack([picture] * 4 + [grey.convert("RGB")] * 2) / 255
    np.testing.assert_allclose(
        [printed["mean"], printed["std"]], [values.mean((0, 1, 2)), values.std((0, 1, 2))], atol=1e-3
    )
    for name in ("phone.jpg", "alpha.png"):
        (home / name).write_bytes((home / name).read_bytes()[:-300])
    assert main(["stats", str(home)]) == 1
    assert {"phone.jpg", "alpha.png"} <= set(re.findall(r"\w+\.\w+", capsys.readouterr().err))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stats", "nowhere"], "nowhere is not a folder"),
        (["stats", "."], "holds no images"),
        (["stats", ".", "--resize", "0"], "--resize"),
        (["check", "-c", "nowhere.yaml"], "nowhere.yaml"),
        (["check", "-c", "bad.yaml"], 'bad.yaml", line'),
        (["check", config("demo"), "--trainer.callbacks.fail_on=Warning"], "never"),
        (["check", "-c", "empty.yaml"], "holds no settings"),
        (["check", "-c", "flat.yaml"], "--model_class"),
        (["check", config("demo"), "--data.sise=3"], "sise"),
        (["check", config("demo"), "--model_class=no.Such"], "no"),
        (["fit", config("image_folder")], "photos is not a folder"),
    ],
)
def test_a_mistake_gets_one_message(arguments, words, capsys):
    Path("bad.yaml").write_text("model: [")
    Path("flat.yaml").write_text("model:\n  lr: 0.1")
    Path("empty.yaml").touch()
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    message = capsys.readouterr().err.partition("dataprof: error: ")[2]
    assert status == 2 and words in message and "Traceback" not in message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "check"),
        (["check"], "Exit status"),
        (["stats"], "--resize"),
        (["tune"], "--step_ms"),
        (["fit", "--trainer.callbacks.help=lightning_dataprof.DataProfiler"], "Which findings stop the run"),
    ],
)
def test_help(arguments, words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(arguments if len(arguments) > 1 else [*arguments, "--help"])
    assert words in " ".join(capsys.readouterr().out.split())
