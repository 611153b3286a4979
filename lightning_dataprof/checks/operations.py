"""Rules on a single operation of the model: before it runs, or once it has failed."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from ..findings import Severity, counted
from ..pipeline.batches import Path, field_name
from ..pipeline.guard import CONVOLUTIONS, LOOKUPS, NORMS, RECURRENT, Operation

CLASS_LOSSES = {"cross_entropy", "nll_loss"}
BINARY_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
PAIRWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"}
LOSSES = CLASS_LOSSES | BINARY_LOSSES | PAIRWISE_LOSSES
_ELEMENTWISE = {"sub", "rsub", "mul", "eq"}


@dataclass(frozen=True)
class Problem:
    code: str
    message: str
    fix: str
    field: Path | None
    severity: Severity = "error"


@dataclass(frozen=True)
class Limit:
    """The values that an operation can take in one argument. Outside them it crashes, on CUDA past recovery."""

    argument: int
    highest: float
    ignored: int | None
    noun: str
    holder: str

    def extremes(self, values: torch.Tensor) -> tuple[float, float] | None:
        """The lowest and highest value, if either is outside the limit."""
        if values.numel():
            few = values.ndim == 1 and len(values) <= 128  # labels, on every batch: a list is quicker
            ends = values.tolist() if few else [end.item() for end in values.aminmax()]
            lo, hi = min(ends), max(ends)
            if lo < 0 or hi > self.highest:
                if self.ignored is None or not (ignored := values == self.ignored).any():
                    return lo, hi
                return self.extremes(values[~ignored])
        return None

    def problem(self, lo: float, hi: float, field: Path | None, severity: Severity = "error") -> Problem:
        bad = lo if lo < 0 else hi
        message = f"{_name(field)} holds the {self.noun} {bad:g}, but {self.holder} 0..{self.highest:g}"
        if self.noun == "target":
            fix = "scale the mask or target to 0..1" + (", dividing by 255" if hi > 100 else "")
        elif self.noun == "position":
            message = f"a sequence of length {hi + 1:g} is too long: {self.holder} 0..{self.highest:g}"
            fix = f"truncate sequences to {self.highest + 1:g} steps, or make the table of positions larger"
        elif self.noun == "id":
            fix = f"make the table larger (num_embeddings > {hi:g}), or map unknown ids to one that it has"
        elif bad < 0 or bad == 255:
            fix = f"if {bad:g} marks what is unlabelled, pass ignore_index={bad:g} to the loss; else map it to a class"
        elif bad == self.highest + 1:
            fix = f"labels start at 0: subtract 1 if they are one-based, or give the model {hi + 1:g} outputs"
        else:
            fix = f"number the classes from 0 without gaps, mend that label, or give the model {hi + 1:g} outputs"
        return Problem("label-range", message, fix, field, severity)


def _name(field: Path | None) -> str:
    return "the input" if field is None else field_name(field)


def _shown(tensor: object) -> str:
    if isinstance(tensor, torch.Tensor):
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    inner = (
        f" of {type(tensor[0]).__name__}, such as {tensor[0]!r:.30}"
        if isinstance(tensor, (list, tuple)) and tensor
        else ""
    )
    return f"a {type(tensor).__name__}{inner}"


def _pair(operation: Operation) -> tuple[torch.Tensor, torch.Tensor] | None:
    both = operation.arguments[:2]
    return (both[0], both[1]) if len(both) == 2 and all(isinstance(item, torch.Tensor) for item in both) else None


def limit_of(operation: Operation) -> Limit | None:
    name, pair = operation.name, _pair(operation)
    if name == "one_hot":
        classes = operation.keywords.get("num_classes", [*operation.arguments, -1][1])
        return Limit(0, classes - 1, None, "label", f"one_hot makes {classes} classes,") if classes > 0 else None
    if pair is None:
        return None
    first, second = pair
    if name in LOOKUPS and not first.is_floating_point():
        counts_up = first.ndim and not operation.lineages[0].fields and first.shape[-1] > len(second)
        noun = "position" if counts_up and first.max() == first.shape[-1] - 1 else "id"
        return Limit(0, len(second) - 1, None, noun, f"{operation} has {len(second)} rows,")
    if name in CLASS_LOSSES and second.dtype == torch.int64 and first.ndim and second.ndim == first.ndim - 1:
        classes = first.shape[first.ndim > 1]
        holder = f"the model gives {name} {counted(classes, 'output')},"
        return Limit(1, classes - 1, operation.keywords.get("ignore_index", -100), "label", holder)
    if name in BINARY_LOSSES and second.is_floating_point():
        return Limit(1, 1, None, "target", f"{name} needs values in")
    return None


def is_fatal(operation: Operation) -> bool:
    return operation.name != "binary_cross_entropy_with_logits"


def broadcasts(operation: Operation) -> Problem | None:
    """A prediction and a target with the same number of values, whose shapes make every pair meet."""
    if operation.name.strip("_") not in PAIRWISE_LOSSES | _ELEMENTWISE or (pair := _pair(operation)) is None:
        return None
    a, b = pair
    target = next((lineage for lineage in operation.lineages[:2] if lineage.fields and not lineage.learned), None)
    predicted = any(lineage.learned and lineage.fields for lineage in operation.lineages[:2])
    by_hand = operation.name not in PAIRWISE_LOSSES
    if a.numel() != b.numel() or a.shape == b.shape or (by_hand and not (target and predicted and a.ndim != b.ndim)):
        return None
    if (shape := _broadcast(a, b)) is None or shape.numel() == a.numel():
        return None
    message = f"{operation} broadcasts {list(a.shape)} against {list(b.shape)} to {list(shape)}"
    message += ", so the loss compares every prediction with every target"
    fix = "give prediction and target one shape, with squeeze(1) or unsqueeze(1)"
    return Problem("loss-broadcast", message, fix, target.field if target else None, "warning")


def _broadcast(a: torch.Tensor, b: torch.Tensor) -> torch.Size | None:
    fits = all(x == y or 1 in (x, y) for x, y in zip(a.shape[::-1], b.shape[::-1]))
    return torch.broadcast_shapes(a.shape, b.shape) if fits else None


def time_axis_is_batch(operation: Operation, samples: int) -> Problem | None:
    if operation.name != "forward" or getattr(operation.module, "batch_first", True) or not operation.tensors:
        return None
    shape, lineage = operation.tensors[0].shape, operation.lineages[0]
    if len(shape) != 3 or not lineage.fields or not shape[0] == samples != shape[1] or samples < 2:
        return None
    if shape[1] % samples == 0 and (lineage.reordered or lineage.rebatched):
        return None  # may be time first after all, with as many steps as there are samples
    message = f"layer {operation.layer} expects time first but gets {list(shape)} from a batch of {samples}"
    return Problem(
        "batch-axis", message + ", so it runs across the samples", "pass batch_first=True", lineage.field, "warning"
    )


def diagnose(operation: Operation, samples: int, error: str) -> Problem | None:
    """Why an operation failed, if the batch is the reason."""
    name, tensors = operation.name, operation.tensors
    if name in LOSSES and len(operation.arguments) > 1 and tensors:
        return _loss(operation)
    field = next((lineage.field for lineage in operation.lineages if lineage.fields), None)
    if not tensors or (field is None and name not in {*CONVOLUTIONS, *LOOKUPS, "linear"}):
        return None
    x, who = tensors[0], str(operation)
    if name in LOOKUPS and x.dtype not in (torch.int32, torch.int64):
        return Problem("dtype-mismatch", f"{who} needs int64 ids but gets {_shown(x)}", "convert with .long()", field)
    if name in CONVOLUTIONS and len(tensors) > 1 and (problem := _convolution(operation, field)):
        return problem
    if name == "linear" and len(tensors) > 1 and x.shape[-1:] != tensors[1].shape[-1:]:
        needed, got = tensors[1].shape[-1], x.shape[-1] if x.ndim else 1
        message = f"{who} expects {counted(needed, 'feature')} but gets {got}, in {_shown(x)}"
        if rebatched := operation.lineages[0].rebatched:
            return Problem("batch-axis", f"{message}: {rebatched}", "keep the batch axis, with flatten(1)", field)
        return Problem("size-mismatch", message, f"resize or flatten the input to fit, or set in_features={got}", field)
    weight = next((tensor for tensor in tensors[1:] if isinstance(tensor, torch.nn.Parameter)), None)
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    if weight is not None and name not in LOOKUPS and weight.dtype != x.dtype and not autocast:
        wanted = _shown(weight).partition("[")[0]
        fix = "v2.ToDtype(torch.float32, scale=True)" if x.dtype == torch.uint8 else f".to(torch.{wanted})"
        return Problem(
            "dtype-mismatch", f"{who} has {wanted} weights but gets {_shown(x)}", f"convert with {fix}", field
        )
    if name in NORMS and samples == 1 and name == "batch_norm":
        return Problem("odd-batch", f"{who} cannot train on a batch of 1 sample", "use a larger batch", field)
    shapes = " and ".join(map(_shown, tensors[: 1 if name in CONVOLUTIONS | NORMS | RECURRENT else 3]))
    message = f"{who} cannot take {shapes}" + (f", in {operation.layer}" if operation.layer not in who else "")
    if re.search("too small|greater than (actual )?input|less than", error):
        return Problem("size-mismatch", f"{message}: it is too small by now", "use larger inputs, or pool less", field)
    joins = name in ("cat", "concat", "add", "add_", "__add__", "__iadd__") and len({t.shape[2:] for t in tensors}) > 1
    fix = (
        "make height and width a multiple of the network's total stride"
        if joins
        else "change the input's size, or the layer"
    )
    return Problem("size-mismatch", message, fix, field)


def _convolution(operation: Operation, field: Path | None) -> Problem | None:
    (x, weight), who = operation.tensors[:2], str(operation)
    groups = getattr(operation.module, "groups", operation.keywords.get("groups", 1))
    needed = len(weight) if "transpose" in operation.name else weight.shape[1] * groups
    layout = f"(batch, {needed}, {('length', 'height, width', 'depth, height, width')[weight.ndim - 3]})"
    if x.ndim > weight.ndim:
        message = f"{who} expects {layout} but gets {_shown(x)}, with an extra axis"
        return Problem(
            "channel-mismatch", message, "squeeze it, or fold it into the batch axis with flatten(0, 1)", field
        )
    if x.ndim < weight.ndim and (x.ndim < weight.ndim - 1 or len(x) != needed):
        message = f"{who} expects {layout} but gets {_shown(x)}: the channel axis is missing"
        return Problem("channel-mismatch", message, "add it to each sample with unsqueeze(0)", field)
    if x.ndim < weight.ndim or x.shape[1] == needed:
        return None
    message = f"{who} expects {counted(needed, 'channel')} but gets {counted(x.shape[1], 'channel')}, in {_shown(x)}"
    if x.shape[-1] == needed:
        fix = "move the channel axis first with permute or transpose, as ToTensor does"
        return Problem("channel-mismatch", message + ", which is channels last", fix, field)
    if x.ndim == 4 and x.shape[2] == needed and needed <= 4:
        fix = "ToTensor and ToImage take (H, W, C); for an array that is already (C, H, W), use torch.from_numpy"
        return Problem("channel-mismatch", message + ", where the channels are on axis 2", fix, field)
    step = {1: "add Grayscale() to the transform (ImageFolder loads every file as RGB), or ", 3: "add v2.RGB(), or "}
    return Problem("channel-mismatch", message, f"{step.get(needed, '')}set in_channels={x.shape[1]}", field)


def _loss(operation: Operation) -> Problem | None:
    (output, target), name, field = operation.arguments[:2], operation.name, operation.lineages[1].field
    if not isinstance(output, torch.Tensor):
        return None
    if not isinstance(target, torch.Tensor):
        fix = "have the dataset return numbers: map each class name to its index"
        return Problem("target-type", f"the target of {name} is {_shown(target)}, not a tensor", fix, field)
    given = f"{name} gets output {_shown(output)} and target {_shown(target)}"
    if (rebatched := operation.lineages[0].rebatched) and output.shape[:1] != target.shape[:1]:
        fix = "keep the batch axis, with flatten(1) or squeeze(1); then fit the input size and the next layer"
        return Problem("batch-axis", f"{given}: {rebatched}, changing the batch size", fix, operation.lineages[0].field)
    if name not in CLASS_LOSSES:
        if output.shape != target.shape:
            fix = "give them one shape, with unsqueeze(1) on the target or squeeze(1) on the output"
            return Problem("target-type", f"{given}, but needs equal shapes", fix, field)
        return Problem("target-type", f"{given}, but needs a float target of that dtype", "use target.float()", field)
    ids = output.shape[:1] + output.shape[2:]
    if target.shape == ids:
        return Problem("target-type", f"{given}, but class labels must be int64", "use target.long()", field)
    if target.shape == output.shape and not target.is_floating_point():
        return Problem("target-type", f"{given}: a one-hot target must be float", "use target.argmax(1)", field)
    extra = target.ndim > len(ids) and target.shape[1] == 1
    fix = "drop the target's extra axis with squeeze(1)" if extra else "put classes on axis 1, and match the other axes"
    return Problem("target-type", f"{given}, but needs labels of shape {list(ids)}", fix, field)
