"""Checks that images reach the model in the range that it was trained on, as far as the data can show that."""

import math

import numpy as np

from concap_scale.data import Points
from concap_scale.remarks import refuse

_LEAST_PIXELS = 64
_RANGE_RATIO = 16


def _are_stored_pixels(points: Points, *, may_be_tokens: bool) -> bool:
    """Whether the rows hold images in the whole numbers of their files. Masks, counts and codes are smaller."""
    values = points.sample[0] + 0  # Booleans become numbers.
    is_flat = values.ndim <= 2
    if points.contents.are_pixels:
        return bool(values.max() > 1)
    if (is_flat and may_be_tokens) or values.min() < 0 or values.max() > 255 or (values % 1).any():
        return False
    if values.dtype == np.uint8:
        return bool(values.max() > (127 if is_flat else 32))
    return bool(values.max() > (254 if is_flat else 127) and math.prod(values.shape[1:]) >= _LEAST_PIXELS)


def check_scaled(points: Points, *, may_be_tokens: bool) -> None:
    """Refuse images for which the user has given no scale."""
    is_the_input = points.key is not None or not points.named
    if is_the_input and _are_stored_pixels(points, may_be_tokens=may_be_tokens):
        refuse(
            "unscaled_images",
            f"The data holds images with values up to {points.sample[0].max():g}, and few models take those. Give "
            "the --scale, --shift, --mean and --std of the training, such as --scale 0.00392156862745098 for 0 to 1, "
            "or --scale 1 if the model does take them so.",
        )


def check_same_range(points: Points, others: Points, flag: str) -> None:
    """Refuse images beside the same kind of data that has been scaled already, since both get one preprocessing."""
    for images, scaled in ((points, others), (others, points)):
        largest, other_largest = (float(np.abs(one.sample[0].astype(float)).max()) for one in (images, scaled))
        is_scaled = scaled.source_dtype.kind == "f" and largest > _RANGE_RATIO * other_largest
        if is_scaled and _are_stored_pixels(images, may_be_tokens=False):
            refuse(
                "ranges_differ",
                f"Of --data and {flag}, one holds pixels up to {largest:g} and the other floats up to "
                f"{other_largest:.3g}, yet both get the same --scale. Store both in the same range.",
            )
