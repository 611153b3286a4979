"""The sweep finds the one odd sample among very many, in whatever form a dataset holds them."""

import io
import os
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import cv2
import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import Model, alarms, only, pixels, profiler, tensors, trainer
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms as T
from torchvision.io import decode_image

from lightning_dataprof import DataProfError, Report, check
from lightning_dataprof.observe.loader import Loader
from lightning_dataprof.observe.machine import ALONE
from lightning_dataprof.observe.sweep.run import sweep

N, ODD = 20_000, 12_345


class Holds(Dataset):
    def __init__(self, length, read=None, **held):
        self.length, self.read = length, read or (lambda self, i: 0)
        vars(self).update(held)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


def swept(dataset, seconds=30):
    found = sweep(Loader.of(dataset), seconds, ALONE)
    assert not found.passed_over
    return found


def labels(odd=9, usual=lambda i: i % 5 * 2):
    return [odd if i == ODD else usual(i) for i in range(N)]


@dataclass
class Entry:
    name: str
    label: int


def in_a_memory_map(values):
    np.save("held.npy", values)
    return np.load("held.npy", mmap_mode="r")


def with_nan():
    table = np.ones((N, 7), np.float32)
    table[ODD, 3] = np.nan
    return table


FORMS = {
    "list": labels,
    "rare category": lambda: labels(3),
    "under an ignored label": lambda: labels(-1, lambda i: -100 if i % 2 else i % 5),
    "odd type": lambda: labels(None),
    "rare name": lambda: labels("Cat", lambda i: ("cat", "dog")[i % 2]),
    "pairs": lambda: [("a", label) for label in labels()],
    "short pair": lambda: labels(("a",), lambda i: ("a", 1)),
    "records": lambda: [{"name": "a", "label": label} for label in labels()],
    "missing key": lambda: labels({"name": "a"}, lambda i: {"name": "a", "label": 1}),
    "dataclasses": lambda: [Entry("a", label) for label in labels()],
    "annotations": lambda: [[{"box": [0, 0, 1, 1], "id": label}] * (1 + i % 3) for i, label in enumerate(labels())],
    "long text": lambda: labels([1] * 99, lambda i: [1] * (10 + i % 9)),
    "token": lambda: labels([1] * 11 + [7], lambda i: [1] * (10 + i % 9)),
    "arrays": lambda: labels(np.float32([1, np.inf]), lambda i: np.ones(2 + i % 3, np.float32)),
    "array": with_nan,
    "tensor": lambda: torch.from_numpy(with_nan()),
    "memory map": lambda: in_a_memory_map(with_nan()),
    "frame": lambda: pd.DataFrame(with_nan()).assign(label=1),
    "missing text in a frame": lambda: pd.DataFrame({"name": labels(None, str)}),
    "series": lambda: pd.Series(labels()),
    "gap in an index": lambda: pd.DataFrame({"label": [1] * (N + 1)}).drop(ODD),
    "arrow": lambda: pa.table({"ids": labels([1] * 11 + [7], lambda i: [1] * (10 + i % 9))}),
    "arrow with a null": lambda: pa.table({"label": labels(None)}),
    "arrow records": lambda: pa.table({"objects": [[{"id": label}] for label in labels()]}),
    "hugging face": lambda: datasets.Dataset.from_dict({"label": labels()}),
    "dict of columns": lambda: {"input_ids": labels([1] * 99, lambda i: [1] * 10)},
    "dict by index": lambda: dict(enumerate(labels())),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_in_any_form(form):
    found = swept(Holds(N, held=FORMS[form]()))
    assert ODD in found.suspects[:12] and all(one.count == N for one in found.swept)


def test_annotations_that_are_looked_up_by_id():
    ids = [f"image{i}" for i in range(N)]
    assert ODD in swept(Holds(N, ids=ids, by_id=dict(zip(ids[::-1], labels()[::-1])))).suspects


ORDER = np.random.default_rng(0).permutation(N)
SOME = ORDER[ORDER % 7 != (ODD + 1) % 7]
WRAPPERS = {
    "subset": lambda inner: Subset(inner, SOME.tolist()),
    "concat": lambda inner: ConcatDataset([TensorDataset(torch.zeros(99)), inner]),
    "by hand": lambda inner: Holds(len(SOME), lambda self, i: self.inner[i], inner=Subset(inner, SOME)),
    "with indices": lambda inner: Holds(len(SOME), lambda self, i: self.inner[self.at[i]], inner=inner, at=SOME),
    "own indices": lambda inner: Holds(len(SOME), lambda self, i: self.y[self.at[i]], y=inner.y, at=SOME.tolist()),
    "repeated": lambda inner: Holds(2 * N, lambda self, i: self.inner[i % N], inner=inner),
    "joined": lambda inner: Holds(N + 70, lambda self, i: self.all[1][i - 70], all=[Holds(70), inner]),
    "shuffled hugging face": lambda inner: Holds(
        N, lambda self, i: self.rows[i]["y"], rows=datasets.Dataset.from_dict({"y": inner.y}).shuffle(seed=0)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_behind_wrappers(wrapper):
    dataset = WRAPPERS[wrapper](Holds(N, lambda self, i: self.y[i], y=labels()))
    assert 9 in [dataset[index] for index in swept(dataset).suspects]


@given(stride=st.sampled_from([1, 7, 32]), place=st.floats(0, 1))
def test_a_long_array_in_windows(stride, place):
    tokens = np.ones(20_011, np.uint16)
    count = (len(tokens) - 32) // stride + 1
    tokens[int(place * ((count - 1) * stride + 31))] = 9
    dataset = Holds(count, lambda self, i: self.tokens[i * stride :][:32], tokens=tokens)
    assert any(9 in dataset[index] for index in swept(dataset).suspects)


def test_a_token_file_that_each_read_opens():
    tokens = np.ones(N * 16, np.uint16)
    tokens[ODD * 16 + 3] = 9
    tokens.tofile("tokens.bin")
    assert (
        ODD in swept(Holds(N, lambda self, i: np.memmap("tokens.bin", np.uint16, "r")[i * 16 :][:16].copy())).suspects
    )


def test_records_that_refer_to_all_records_take_no_longer():
    records = [Entry("a", label) for label in labels()]
    for record in records:
        record.name = records
    assert ODD in swept(Holds(N, records=records)).suspects


class OwnList(list):
    def __getitem__(self, index):
        raise SystemExit


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(N).to(torch.float8_e4m3fn),
        lambda: np.full(N, 2**63 + 1, np.uint64),
        lambda: [np.timedelta64(1, "s")] * N,
        lambda: OwnList([0] * N),
    ],
)
def test_a_column_that_cannot_be_looked_through_costs_only_itself(make):
    found = sweep(Loader.of(Holds(N, odd=make(), y=labels())), 30, ALONE)
    assert ODD in found.suspects and [one.what for one in found.swept] == ["Holds.y"]


def test_many_long_arrays_are_not_joined():
    recording = np.ones(500_000, np.float32)
    dataset = Holds(300, clips=[recording[:9], *(recording[start:] for start in range(298)), recording[:9]])
    tracemalloc.start()
    swept(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_what_the_sampler_leaves_out_is_not_nominated():
    found = sweep(Loader.of(DataLoader(Holds(N, y=labels()), sampler=range(ODD))), 30, ALONE)
    assert max(found.suspects) < ODD


# Files.

FILES, BAD = 600, 345


def encoded(suffix, mode="RGB", size=16):
    picture, file = Image.fromarray(pixels(1, size)[0]).convert(mode), io.BytesIO()
    np.save(file, np.asarray(picture)) if suffix == "npy" else picture.save(file, {"jpg": "JPEG"}.get(suffix, suffix))
    return file.getvalue()


def written(pattern, bad=None):
    suffix = pattern.rpartition(".")[2]
    good = encoded(suffix)
    for number in range(FILES):
        (path := Path(pattern.format(number, ("cat", "dog")[number % 2]))).parent.mkdir(parents=True, exist_ok=True)
        if (contents := bad(suffix, good) if bad and number == BAD else good) is not None:
            path.write_bytes(contents)


DAMAGE = {
    "missing": lambda suffix, good: None,
    "empty": lambda suffix, good: b"",
    "cut short": lambda suffix, good: good[:-40],
    "grey": lambda suffix, good: encoded(suffix, "L"),
    "small": lambda suffix, good: encoded(suffix, size=4),
    "a web page": lambda suffix, good: b"<html>404</html>",
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "npy", "webp"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damage_to_one_file(damage, suffix, without_seal):
    if (damage, suffix) != ("grey", "webp"):  # which has no grey
        written("data/{0}." + suffix, DAMAGE[damage])
        assert BAD in swept(Holds(FILES, paths=[f"data/{i}.{suffix}" for i in range(FILES)])).suspects[:4]


def test_bytes_after_the_end_of_a_picture_are_no_damage(without_seal):
    written("data/{0}.jpg", lambda suffix, good: good + bytes(999))
    assert not swept(Holds(FILES, paths=sorted(Path("data").iterdir()))).bad_files


def read_table(self, i):
    row = self.frame.iloc[i]
    return Image.open(os.path.join("data", row.kind, f"img_{row.number:05d}.png")).size


def read_with_a_mask(self, i):
    return [Image.open(path).size for path in (self.paths[i], self.paths[i].replace("in/", "out/")[:-4] + "_m.png")]


def read_in_c(self, i):
    return decode_image(os.path.join("data", self.ids[i] + "_x.png"))


WAYS_TO_A_PATH = {
    "table": (
        "data/{1}/img_{0:05d}.png",
        read_table,
        {"frame": pd.DataFrame({"kind": ["cat", "dog"] * (FILES // 2), "number": range(FILES)})},
    ),
    "mask": ("out/{0}_m.png", read_with_a_mask, {"paths": [f"in/{i}.jpg" for i in range(FILES)]}),
    "index": ("data/{0:04}.npy", lambda self, i: np.load(f"data/{i:04}.npy"), {}),
    "reader in C": ("data/{0}_x.png", read_in_c, {"ids": list(map(str, range(FILES)))}),
    "opencv": (
        "data/i{0:03}.png",
        lambda self, i: cv2.imread(f"data/i{self.ids[i]:03}.png"),
        {"ids": np.arange(FILES)},
    ),
    "records": ("data/{0}.png", lambda self, i: Path("data", self.rows[i]["file"]).read_bytes(), {}),
}
WAYS_TO_A_PATH["records"][2]["rows"] = [{"source": "web", "file": f"{i}.png"} for i in range(FILES)]


@pytest.mark.parametrize("way", WAYS_TO_A_PATH)
def test_paths_are_learned_from_reads(way):
    pattern, read, held = WAYS_TO_A_PATH[way]
    written("in/{0}.jpg")
    written(pattern, DAMAGE["missing"])
    found = swept(Holds(FILES, read, **held))
    assert [list(paths) for paths in found.bad_files.values()] == [[BAD]]


def test_slow_storage_is_asked_in_threads_and_left_in_time(monkeypatch, either_platform):
    written("data/{0}.png")
    real_open = os.open
    monkeypatch.setattr(
        os, "open", lambda path, *rest: time.sleep(0.05 * ("data/" in str(path))) or real_open(path, *rest)
    )
    files = next(
        one
        for one in swept(Holds(FILES * 99, paths=[f"data/{i}.png" for i in range(FILES)] * 99), 1).swept
        if one.are_files
    )
    assert 40 < files.count < files.total


# In a run.


def photos(self, i):
    return T.ToTensor()(Image.open(self.paths[i])), self.y[i]


def with_one_bad_file(damage, shuffle=False):
    written("data/{0}.jpg", DAMAGE[damage])
    order = [i % BAD for i in range(N)]
    order[ODD] = BAD
    return DataLoader(Holds(N, photos, paths=[f"data/{i}.jpg" for i in order], y=[i % 3 for i in order]), 8, shuffle)


@pytest.mark.parametrize("every", [1, 5])
def test_a_bad_val_file_stops_the_run_before_its_first_step(every):
    run = trainer(callback := profiler(budget=9), num_sanity_val_steps=0, check_val_every_n_epoch=every, max_epochs=5)
    with pytest.raises(DataProfError, match=rf"unreadable-file[\s\S]*val data, sample {ODD}"):
        run.fit(Model(), DataLoader(TensorDataset(tensors(), torch.arange(48) % 3), 8), with_one_bad_file("cut short"))
    assert run.global_step == 0 and "Swept 20,000 files and 2 whole columns" in str(callback.report)
    callback.report.save("report.json")
    assert Report.load("report.json").swept == callback.report.swept


def test_val_that_the_run_never_comes_to_does_not_stop_it():
    run = trainer(profiler(), num_sanity_val_steps=0, check_val_every_n_epoch=5)
    run.fit(Model(), DataLoader(TensorDataset(tensors(), torch.arange(48) % 3), 8), with_one_bad_file("missing"))
    assert run.global_step == 6


def test_a_file_that_a_reader_in_c_cannot_decode_is_named():
    written("data/{0}.png", DAMAGE["a web page"])
    dataset = Holds(
        FILES * 9, lambda self, i: cv2.imread(f"data/{self.ids[i]}.png").shape, ids=np.arange(FILES * 9) % BAD
    )
    dataset.ids[4000] = BAD
    only(check(dataset, budget=3), "sample 4000 (data/345.png)")


def test_offsets_are_not_taken_for_tokens():
    def window(self, i):
        return torch.randint(50, (8,))

    model, dataset = Model(nn.Embedding(50, 2), step=lambda net, x: net(x).sum()), Holds(N, window, at=np.arange(N + 1))
    trainer(callback := profiler(), max_steps=1).fit(model, DataLoader(dataset, 8, True))
    assert not alarms(callback.report)


def test_a_gap_in_the_index_of_a_table_is_named():
    labels = pd.Series([0] * (N + 1)).drop(ODD)
    report = check(Holds(N, lambda self, i: self.labels[i], labels=labels), budget=3)
    only(report, f"sample {ODD}", "reset_index")


def test_without_a_seal_the_sweep_alone_warns(without_seal):
    loader = with_one_bad_file("missing", shuffle=True)
    loader.dataset.y[17_000] = 3
    trainer(callback := profiler(budget=9), max_steps=1).fit(Model(), loader)
    file, label = alarms(callback.report)
    assert "345.jpg" in file and "is missing" in file and "Holds.y holds the label 3" in label and "17000" in label


def test_an_id_in_a_token_file_that_is_read_at_random_places():
    def window(self, i):
        return torch.from_numpy(self.tokens[np.random.randint(len(self.tokens) - 8) :][:8])

    tokens = np.random.default_rng(0).integers(0, 50, 10**7)
    tokens[7_654_321] = 77
    model = Model(nn.Embedding(50, 2), step=lambda net, batch: net(batch).sum())
    trainer(callback := profiler(), max_steps=1).fit(model, DataLoader(Holds(N, window, tokens=tokens), 8, True))
    only(callback.report, "Holds.tokens holds the id 77")
