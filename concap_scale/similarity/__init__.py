"""Stage 2: the similarity matrix as tiles, and the operators through which stage 3 multiplies by it."""

from concap_scale.similarity.operators import Implicit, Mixture, Tiled
from concap_scale.similarity.tiles import SLAB_POINTS, WriteTiles
from concap_scale.similarity.view import LabelView

__all__ = ["SLAB_POINTS", "Implicit", "LabelView", "Mixture", "Tiled", "WriteTiles"]
