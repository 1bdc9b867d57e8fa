"""Turns the user's module, factory or model file into a checked float32 network that gives tangents."""

from concap_scale.models.checks import ModelInfo, check_model
from concap_scale.models.model import Model, open_model
from concap_scale.models.network import Network, Tangents
from concap_scale.models.torch_settings import single_threaded

__all__ = ["Model", "ModelInfo", "Network", "Tangents", "check_model", "open_model", "single_threaded"]
