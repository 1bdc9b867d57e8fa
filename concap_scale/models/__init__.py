"""Users' modules, factories and model files, as one checked float32 network."""

from concap_scale.models.checks import ModelInfo, check_model
from concap_scale.models.model import Model, open_model
from concap_scale.models.network import Network, Tangents
from concap_scale.models.torch_settings import single_threaded

__all__ = ["Model", "ModelInfo", "Network", "Tangents", "check_model", "open_model", "single_threaded"]
