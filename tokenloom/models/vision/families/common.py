"""What the families of encoders share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.encoder import EncoderArchitecture
from tokenloom.models.vision.processors import Processor

Settings = Mapping[str, Any]  # in the words of preprocessor_config.json and processor_config.json
Described = tuple[Processor, EncoderArchitecture]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
# Means and standard deviations.
HALVES = ([0.5] * 3, [0.5] * 3)
CLIP = ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])


def pixels(settings: Settings, resample: int, moments: tuple[list[float], list[float]] | None) -> dict[str, Any]:
    """A processor's fields for resizing and scaling. The arguments are the family's defaults."""
    if not settings.get("do_resize", True) or settings.get("do_center_crop"):
        raise UnsupportedError("an image processor that crops, or that does not resize")
    mean, deviation = np.zeros(3), np.ones(3)
    if settings.get("do_normalize", moments is not None):
        mean += settings.get("image_mean", moments[0] if moments else 0)
        deviation *= settings.get("image_std", moments[1] if moments else 1)
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return {
        "resample": settings.get("resample", resample),
        "scale": tuple((factor / deviation).tolist()),
        "offset": tuple((-mean / deviation).tolist()),
    }


def rope_theta(config: Any, default: float = 10000.0) -> float:
    return float((getattr(config, "rope_parameters", None) or {}).get("rope_theta", default))
