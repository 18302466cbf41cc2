"""Finding a checkpoint's head for multi-token prediction. No answer needs it, so one that does not fit is left out."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.weights import precision_of
from tokenloom.models.architecture import Architecture
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.faults import warn_of_lost_head
from tokenloom.models.checkpoints.stored import FLOATS
from tokenloom.models.dry_run import NoKernels, Shapes
from tokenloom.models.layers.prediction import PredictionHead, Predictor
from tokenloom.models.reader import Reader


class FoundHead(NamedTuple):
    head: PredictionHead  # with the whole prefix that its names have in the checkpoint
    tensors: set[str]  # those that it reads


def find_prediction_head(architecture: Architecture, checkpoint: Checkpoint, *, quietly: bool) -> FoundHead | None:
    """Fine-tuning and quantizing often drop a head and leave it in the config, so only the tensors tell."""
    if not (head := architecture.prediction_head):
        return None
    prefixes = (root + head.prefix for root in architecture.roots)
    if not (prefix := next((each for each in prefixes if any(n.startswith(each) for n in checkpoint.tensors)), None)):
        return None
    head, shapes = replace(head, prefix=prefix), Shapes(checkpoint)
    kernels = cast(AnyKernels, NoKernels(precision_of(checkpoint.dtype())))
    try:
        with np.errstate(all="ignore"):
            Predictor(head, Reader(shapes, kernels, architecture.hidden, context=1), len(architecture.layers))
        for name in sorted(shapes.read):
            if (dtype := checkpoint.tensors[name].dtype) not in (*FLOATS, None):
                raise StartupError(f"{name} is {dtype}, and no quantization config gives its scales.")
    except StartupError as error:
        if not quietly:
            warn_of_lost_head(error)
        return None
    return FoundHead(head, shapes.read)
