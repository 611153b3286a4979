"""The report in the terminal, a notebook, JSON and TensorBoard."""

import io
from pathlib import Path

import numpy as np
import pytest
from kit import Data, Made, Model, Pairs, convnet, events, fit, pixels, profiler, tensors, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.plugin_util import markdown_to_safe_html
from torchvision import transforms as T

from lightning_dataprof import AutoNormalize, DataProfError, Finding, Report
from lightning_dataprof.report import tensorboard, terminal

MARKUP = "[bold]x[/bold] <b>y</b> *z* ``` \x1b[31m\n# big"


def data():
    steps = T.Compose([T.ToTensor(), AutoNormalize()])
    return Data(Pairs(pixels(), T.Compose([T.ToPILImage(), T.RandomCrop(16), steps])), Pairs(pixels(24, seed=1), steps))


def test_tensorboard_gets_pictures_histograms_text_and_a_layout():
    logger = TensorBoardLogger(".")
    trainer(profiler(), logger=logger).fit(Model(), datamodule=data())
    written = events(logger.log_dir)
    tags, splits = written.Tags(), ("train", "val")
    assert set(tags["images"]) == {f"data/{split}/{name}" for split in splits for name in ("steps", "batch")}
    names = ("labels", "input_channel_0", "input_channel_1", "input_channel_2")
    assert set(tags["histograms"]) == {f"data/{split}/{name}" for split in splits for name in names}
    assert {"custom_scalars__config__", "data/report/text_summary"} <= set(tags["tensors"])
    assert b"waited for data" in written.Tensors("data/report/text_summary")[-1].tensor_proto.string_val[0]
    sheet = np.asarray(Image.open(io.BytesIO(written.Images("data/val/batch")[0].encoded_image_string)))
    assert np.abs(sheet[6:134:8, 6:134:8].astype(int) - pixels(24, seed=1)[0]).max() <= 1  # normalization is undone


@pytest.mark.parametrize("fault", ["transform", "model"])
def test_a_run_that_failed_fast_leaves_it_all_behind(fault):
    logger, module = TensorBoardLogger("."), data()
    if fault == "transform":
        module.train_set.transform = T.Compose([T.ToTensor(), T.ToTensor()])
        module.val_set.transform = T.ToTensor()
    with pytest.raises(DataProfError):
        trainer(profiler(), logger=logger).fit(Model(convnet(1)), datamodule=module)
    written = events(logger.log_dir)
    assert "data/train/steps" in written.Tags()["images"] and "data/val/labels" in written.Tags()["histograms"]
    assert b"error[" in written.Tensors("data/report/text_summary")[-1].tensor_proto.string_val[0]
    assert Report.load(Path(logger.log_dir, "dataprof/report.json")).errors


def test_it_fits_a_screen_and_survives_json():
    report = fit(data())
    lines = str(report).splitlines()
    assert len(lines) <= 24 and any(line.split()[:4] == ["ToTensor", "tensor", "[3,", "16,"] for line in lines)
    report.findings.append(Finding("contract", "error", "é", "b", "c", samples=("x", "y")))
    report.save("report.json")
    assert Report.load("report.json") == report
    Path("newer.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="newer release"):
        Report.load("newer.json")


def test_the_users_text_stays_text(capsys):
    report = fit(Made(lambda i: {MARKUP: tensors(1, 8 + i % 2)[0]}))
    report.not_checked.append(MARKUP)
    terminal.show(terminal.lines(report))
    out = capsys.readouterr().out
    assert out.count("[bold]x[/bold] <b>y</b>") >= 2 and "\x1b" not in out and "<b>" not in report._repr_html_()

    class Writer:
        def add_text(self, tag, text, step):
            self.html = markdown_to_safe_html(text)

    tensorboard.write_report(writer := Writer(), report, 0)
    assert writer.html.count("<pre>") == 1 and not any(tag in writer.html for tag in ("<b>", "<em>", "<h1>"))
