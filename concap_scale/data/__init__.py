"""Files, arrays and loaders, all read a block of rows at a time.

`sources` chooses a reader in `formats`, which returns `Contents`. `points` selects, preprocesses and checks its rows.
"""

from concap_scale.data.blocks import Dataset
from concap_scale.data.contents import Encoder, ModelTraits, Selection
from concap_scale.data.matrices import scan_matrix
from concap_scale.data.points import Points, open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import open_array, reference

__all__ = [
    "Dataset",
    "Encoder",
    "ModelTraits",
    "Points",
    "Preprocessing",
    "Selection",
    "open_array",
    "open_points",
    "reference",
    "scan_matrix",
]
