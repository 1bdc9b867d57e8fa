"""Opening points together with everything that the readers say about them."""

import warnings

from concap_scale.data.points import open_points
from concap_scale.errors import ConcapWarning
from concap_scale.remarks import collecting_remarks


def read(data, targets=None, **options):
    """The points, with their `values`, their other `arrays`, the `codes` of their faults and all that was `said`."""
    with warnings.catch_warnings(), collecting_remarks() as remarks:
        warnings.simplefilter("ignore", ConcapWarning)
        with open_points(data, targets, **options) as points:
            points.fingerprint = points.scan()
            points.values, points.arrays = points.read(0, 9999), points.read_named(0, 9999)
    found = [*remarks.faults, *remarks.doubts, *(points.classes.suspicions if points.classes else ())]
    points.codes = [doubt.code for doubt in found]
    points.said = "\n".join([*remarks.notes, *found])
    return points
