"""Stage 1: the tangent map at every point, and the class that each gives every evaluation point."""

from concap_scale.concepts.labels import LabelBands
from concap_scale.concepts.tangents import ModelJob, WriteConcepts, WriteFeatures, bias_of

__all__ = ["LabelBands", "ModelJob", "WriteConcepts", "WriteFeatures", "bias_of"]
