"""Rules on how the splits are made, and on what should be the same between them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..findings import Finding, Severity, counted, numbers
from ..pipeline.augmentations import find_augmentations
from ..pipeline.batches import Path
from ..pipeline.datasets import as_indices, file_list, path_in
from ..pipeline.feeds import Feed
from ..pipeline.objects import walk
from ..pipeline.scan import Scan, named
from .values import other_preprocessing

_MOST_FILES_COMPARED = 100_000
_CLASS_MAP = re.compile(r"(class|label|cls|cat)\w*?_?(to_?|2)(idx|id|index|int)|(class|label)_(map|ids|index)")
_LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class")


def empty_dataset(split: str, dataset: Any, cause: BaseException | None = None) -> Finding:
    message = f"the {split} dataset is empty: {type(dataset).__name__} has no samples"
    fix = "check the folder, the file extension and the sizes of the split"
    return Finding("empty-split", "error" if cause else "warning", f"{split} data", message, fix, cause=cause)


def empty_split(feed: Feed) -> Iterator[Finding]:
    if (indices := feed.known_indices) is None:
        return
    if not len(indices):
        yield empty_dataset(feed.name, feed.dataset)
    elif feed.drop_last and not len(feed.loader):
        message = (
            f"there are no batches: drop_last=True drops all {len(indices)} samples at batch_size={feed.batch_size}"
        )
        yield Finding("empty-split", "warning", f"{feed.name} loader", message, "lower batch_size, or unset drop_last")


def _class_maps(feed: Feed) -> list[dict[str, int]]:
    datasets = (node for node in walk(feed.dataset) if hasattr(type(node), "__getitem__"))
    maps = (
        item for node in datasets for name, item in getattr(node, "__dict__", {}).items() if _CLASS_MAP.search(name)
    )
    return [
        m for m in maps if isinstance(m, dict) and all(isinstance(k, str) and isinstance(v, int) for k, v in m.items())
    ]


def class_mapping(feed: Feed, train: Feed | None) -> Iterator[Finding]:
    own, place = _class_maps(feed), f"{feed.name} data"
    for classes in own:
        if hidden := [name for name in classes if re.match(r"\.\w|__MACOSX|__pycache__", name)]:
            message = f"the hidden folder {hidden[0]!r} counts as class {classes[hidden[0]]} of {len(classes)}"
            yield Finding(
                "class-mapping", "warning", place, message + ", which shifts the labels", "delete that folder"
            )
            return
    reference = _class_maps(train or feed)
    parts = [*feed.parts, *(train or feed).parts]
    remapped = any(getattr(part.dataset, "target_transform", None) for part in parts)
    for classes in own if reference and not remapped else ():
        agrees = train is not None and train is not feed and classes in reference
        moved = [name for name in classes if reference[0].get(name, classes[name]) != classes[name]]
        if moved and not agrees and (len(own) == 1 or len(feed.parts) > 1):
            message = f"class {moved[0]!r} has label {classes[moved[0]]} here but {reference[0][moved[0]]} in train"
            missing = sorted(reference[0].keys() - classes.keys())[:3]
            fix = "give every split the same class folders, or build the mapping once and share it"
            yield Finding(
                "class-mapping", "warning", place, message, fix, f"missing here: {missing}" if missing else ""
            )


def unseen_labels(scan: Scan, train: Scan, path: Path) -> Iterator[Finding]:
    """For a field that is known to be the target of a classifier; elsewhere, disjoint classes are often the point."""
    own, trained = ([value.lo for value in one.column(path) if np.prod(value.shape) == 1] for one in (scan, train))
    classes = set(trained)
    unseen = [label for label in own if label not in classes]
    if len(trained) >= 10 * len(classes) > 10 and len(unseen) > len(own) / 2 > 4:
        message = f"{len(unseen)} of {len(own)} {scan.feed.name} samples have labels never seen in train, such as "
        fix = "shuffle or stratify before splitting, and use one label mapping for every split"
        yield Finding("class-mapping", "warning", scan.place(), f"{message}{unseen[0]:g}", fix)


def subset_transform(feed: Feed) -> Iterator[Finding]:
    transform = vars(feed.dataset).get("transform") if type(feed.dataset) is Subset else None
    if callable(transform) and not any(node is transform for node in walk(feed.dataset.dataset, feed.collate)):
        message = f"the transform set on the {feed.name} Subset never runs: a Subset ignores it, and uses its dataset's"
        fix = "make one dataset per split, each with its own transform, and give them the split's indices"
        yield Finding("transform-unused", "warning", f"{feed.name} data", message, fix)


def unshuffled(scan: Scan) -> Iterator[Finding]:
    feed = scan.feed
    if not (feed.in_order and scan.typical and feed.reachable is not None and isinstance(feed.reachable, range)):
        return
    ordered, fields = sorted(scan.good, key=lambda sample: sample.index), scan.typical[0].fields
    for path, value in fields.items():
        is_label = path and (path[-1] == 1 or str(path[-1]).lower() in _LABEL_NAMES)
        if not (is_label and value.whole and np.prod(value.shape) == 1):
            continue
        labels = np.array([label.lo for label in scan.column(path, ordered)])
        classes, runs = len(set(labels)), 1 + np.count_nonzero(np.diff(labels))
        long_runs = len(feed.reachable) / runs >= max(feed.batch_size or 1, 4) and len(labels) >= 4 * runs
        if classes > 1 and runs <= classes * len(feed.parts) and long_runs:
            message = f"the samples are sorted by label, {scan.name(path)}, and the loader does not shuffle"
            message += ", so most batches hold a single class"
            yield Finding("unshuffled-labels", "warning", f"{feed.name} loader", message, "pass shuffle=True")


def _augmentations(scan: Scan) -> set[str]:
    return {calls[0][1].name for calls in scan.steps if calls[0][1].augmentation}


def eval_augmented(scan: Scan, train: Scan) -> Iterator[Finding]:
    own, trained = _augmentations(scan), _augmentations(train)
    if not own or scan.feed.split == "predict" or not any(scan.main in sample.varies for sample in scan.traced):
        return
    sample = scan.traced[0]
    images = [value for value in sample.fields.values() if value.chw and not value.mask_like]
    views = len(images) != 1 or len({step.identity for step in sample.steps}) < len(sample.steps)
    repeated = len({s.content for s in scan.good}) < 0.6 * len(scan.good)
    inherited = own == trained if scan.feed.split == "test" else own <= trained
    severity: Severity = "warning" if inherited and not views and not repeated else "note"
    message = f"{scan.feed.name} samples are augmented at random ({', '.join(sorted(own))}), so its scores are noisy"
    fix = "give the split a dataset object of its own with a fixed transform; .transform on a Subset has no effect"
    yield Finding("eval-augmented", severity, scan.place(), message, fix)


def transform_unused(train: Feed, other: Feed, holder: Any) -> Iterator[Finding]:
    """An augmenting transform that no split uses, while two splits share one dataset object."""
    shared = {id(part.dataset) for part in train.parts} & {id(part.dataset) for part in other.parts}
    if not shared or find_augmentations([part.dataset for part in train.parts], train.collate):
        return
    spare = {name: item for name, item in getattr(holder, "__dict__", {}).items() if callable(item)}
    for name, transform in spare.items():
        if steps := find_augmentations(transform):
            message = f"{name} ({type(steps[0]).__name__}, ...) never runs, so training has no augmentation: train and "
            message += f"{other.name} share one dataset object, which keeps only the transform that was set last"
            fix = "make one dataset per split, each with its own transform, and give them the split's indices"
            yield Finding("transform-unused", "warning", "train data", message, fix)


def preprocessing(scan: Scan, train: Scan, has_hooks: bool) -> Iterator[Finding]:
    name, fix = scan.feed.name, "prepare every split as the training split is prepared; AutoNormalize() does that"
    if scan.main != train.main or not (scan.typical and train.typical):
        return
    if both := other_preprocessing(scan.main, scan.good, train.good):
        message = f"{name} is preprocessed differently: it has {both[0]}, but train has {both[1]}"
        # A transfer hook may make up for a missing step; the first layer's input will tell.
        severity: Severity = "note" if has_hooks and both[0].startswith("values") else "warning"
        yield Finding("split-preprocessing", severity, scan.place(), message, fix)
        return
    (mine, error), (theirs, train_error) = _colour(scan), _colour(train)
    if mine is not None and theirs is not None:
        straight, swapped = np.abs(mine - theirs).max(), np.abs(mine[::-1] - theirs).max()
        tints = [float(means[0] - means[2]) for means in (mine, theirs)]
        clear = min(abs(tints[0]) / error, abs(tints[1]) / train_error) > 5 and tints[0] * tints[1] < 0
        if clear and swapped < straight / 3:
            message = f"red and blue look swapped (BGR against RGB): channel means are {numbers(mine)} in {name}"
            fix = "read every split the same way; after cv2.imread, convert with cv2.COLOR_BGR2RGB"
            yield Finding("split-preprocessing", "warning", scan.place(), f"{message}, {numbers(theirs)} in train", fix)


def _colour(scan: Scan) -> tuple[np.ndarray | None, float]:
    """Channel means from before normalization, and the standard error of red minus blue."""
    means = np.array([value.channel_means for value in scan.column(scan.main) if value.channel_means])
    if len(means) < 16:
        return None, 0.0
    for step in reversed(scan.traced[0].steps if scan.traced else []):
        if len(step.mean) in (1, 3) and len(step.std) in (1, 3):
            means = means * step.std + step.mean
    return means.mean(0), float((means[:, 0] - means[:, 2]).std() / np.sqrt(len(means))) + 1e-9


def overlap(scan: Scan, train: Scan, severity: Severity) -> Iterator[Finding]:
    if scan.feed.reachable is None or len(scan.feed.reachable) < 8:  # one graph or series, split inside the sample
        return
    shared, total = _same_entries(scan.feed, train.feed)
    if not shared:
        shared, total = _same_samples(scan, train)
    if shared:
        name, example = scan.feed.name, named(scan.feed, shared[0])
        message = f"{name} overlaps train: {len(shared):,} of {counted(total, 'sample')} compared are in both"
        fix = "split once, with a seeded generator, and use those indices for every copy of the dataset"
        yield Finding(
            "split-overlap", severity if len(shared) > total / 50 else "note", scan.place(example), message, fix
        )


def _same_entries(feed: Feed, train: Feed) -> tuple[list[int], int]:
    """Samples that are the same entry of one dataset object, or the same file of two lists of files."""
    shared: list[int] = []
    for part in feed.parts[:16]:
        for other in train.parts[:16]:
            if max(len(part.inner), len(other.inner)) > 20 * _MOST_FILES_COMPARED:
                continue
            if part.dataset is other.dataset:
                shared += as_indices(part.outer)[np.isin(as_indices(part.inner), as_indices(other.inner))].tolist()
            elif len(part.inner) + len(other.inner) <= _MOST_FILES_COMPARED and _one_file_each(part.dataset):
                mine, theirs = file_list(part.dataset) or (), file_list(other.dataset) or ()
                trained = {path_in(theirs[i]) for i in other.inner if i < len(theirs)}
                shared += [
                    int(o) for o, i in zip(part.outer, part.inner) if i < len(mine) and path_in(mine[i]) in trained
                ]
    return list(dict.fromkeys(shared)), sum(len(part.inner) for part in feed.parts)


def _one_file_each(dataset: Any) -> bool:
    files = file_list(dataset)
    return files is not None and len({path_in(entry) for entry in files[:1000]}) == len(files[:1000])


def _same_samples(scan: Scan, train: Scan) -> tuple[list[int], int]:
    trained = [sample.content for sample in train.good if sample.content]
    known = set(trained)
    shared = [sample.index for sample in scan.good if sample.content in known]
    # Rows of a table repeat by chance, and patches share a file: the training split shows how often.
    by_chance = 1 - len(known) / max(len(trained), 1)
    return shared if len(shared) > (0.02 + 4 * by_chance) * len(scan.good) + 2 else [], len(scan.good)
