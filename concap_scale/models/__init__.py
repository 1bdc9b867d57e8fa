"""Turns the user's module, factory or model file into a checked float32 network that gives tangents."""

from concap_scale.models.checks import ModelInfo, check_model, takes_fewer_columns
from concap_scale.models.hub_encoder import Encoder, open_encoder
from concap_scale.models.model import Model, open_model
from concap_scale.models.network import Network, Tangents
from concap_scale.models.outputs import class_names
from concap_scale.models.signature import Rows, arguments_of, join_rows, padding_of
from concap_scale.models.weights import saved_step
from concap_scale.torch_settings import single_threaded

__all__ = [
    "Encoder",
    "Model",
    "ModelInfo",
    "Network",
    "Rows",
    "Tangents",
    "arguments_of",
    "check_model",
    "class_names",
    "join_rows",
    "open_encoder",
    "open_model",
    "padding_of",
    "saved_step",
    "single_threaded",
    "takes_fewer_columns",
]
