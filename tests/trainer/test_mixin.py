"""The mixin, with and without a Trainer."""

from unittest import mock

import pytest
from kit import (
    Data,
    Made,
    Model,
    Pairs,
    profiler,
    tensors,
    trainer,
)
from torchvision import transforms as T

from lightning_dataprof import DataProfError, DataProfMixin, DataProfWarning
from lightning_dataprof.observe import ahead

X = tensors()


class Mixed(DataProfMixin, Data):
    pass


TO_TENSOR = T.ToTensor()


def test_a_dataset_that_its_start_hook_does_not_mend_still_fails_fast():
    class WithHook(Model):
        def on_train_start(self):
            pass

    for callbacks, kind in (([profiler()], Data), ([], Mixed)):
        run = trainer(*callbacks)
        with pytest.raises(DataProfError, match="sample 40"):
            run.fit(WithHook(), datamodule=kind(Made(lambda i: (X[i], 0 // (i - 40))), shuffle=False))
        assert run.global_step == 0


def test_the_mixin_validates_when_setup_ends_and_reads_once_beside_the_callback():
    with pytest.raises(DataProfError) as caught:
        (data := Mixed(Pairs(X, TO_TENSOR))).setup("fit")
    assert isinstance(caught.value.__cause__, TypeError) and data.report.errors == caught.value.findings
    with mock.patch.object(ahead, "read_sealed", wraps=ahead.read_sealed) as read_sealed:
        trainer(callback := profiler()).fit(Model(), datamodule=(data := Mixed(Pairs(X))))
    assert read_sealed.call_count == 1 and data.report is callback.report


def test_a_failed_attach_costs_one_warning(monkeypatch, recwarn):
    monkeypatch.setattr("lightning_dataprof.trainer.hooks.PATCHES", {})
    monkeypatch.setattr("lightning_dataprof.trainer.hooks.is_patched", mock.Mock(side_effect=AttributeError))
    (run := trainer()).fit(Model(), datamodule=(data := Mixed(Pairs(X))))
    assert run.global_step == 6 and [warning.category for warning in recwarn].count(DataProfWarning) == 1
    assert "everything: lightning_dataprof failed with KeyError" in data.report.not_checked[0]
