"""Turns the user's module, factory or model file into a checked float32 network that gives tangents."""

from concap_scale.models.hub import open_encoder
from concap_scale.models.info import ModelInfo, check_model, takes_fewer_columns
from concap_scale.models.inputs import arguments_of, padding_of
from concap_scale.models.model import Model, name_factory_arguments, open_model
from concap_scale.models.network import Network, Rows, Tangents, join_rows
from concap_scale.models.outputs import class_names
from concap_scale.models.weights import saved_step
from concap_scale.torch_settings import single_threaded

__all__ = [
    "Model",
    "ModelInfo",
    "Network",
    "Rows",
    "Tangents",
    "arguments_of",
    "check_model",
    "class_names",
    "join_rows",
    "name_factory_arguments",
    "open_encoder",
    "open_model",
    "padding_of",
    "saved_step",
    "single_threaded",
    "takes_fewer_columns",
]
