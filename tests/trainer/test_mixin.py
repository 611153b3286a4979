"""The mixin, with and without a Trainer."""

import multiprocessing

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

from lightning_dataprof import DataProfError, DataProfMixin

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
    reads = []
    for kind in (Data, Mixed):
        count = multiprocessing.Value("i")

        def read(i, count=count):
            with count.get_lock():
                count.value += 1
            return X[i], i % 3

        trainer(callback := profiler()).fit(Model(), datamodule=(data := kind(Made(read))))
        reads.append(count.value)
    assert reads[0] == reads[1] and data.report is callback.report
