"""The tokenizer or image processor of an `hf:` model."""

import inspect
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch

from concap_scale.errors import InputError, whole_number
from concap_scale.factories import hub_name
from concap_scale.models.hub import SavedClassifier, library
from concap_scale.remarks import doubt

if TYPE_CHECKING:
    from PIL.Image import Image

Texts = Sequence[str | tuple[str, str]]  # A pair is one sample of two sentences.

_NO_LIMIT = 1_000_000  # A tokenizer with no limit of its own gives a far larger number.


def _positions(transformers: ModuleType, config: object) -> int | None:
    """How many tokens the model has positions for. RoBERTa and its kin number them from after the padding id."""
    with torch.device("meta"):
        auto = transformers.AutoModelForSequenceClassification
        module = auto.from_config(config, trust_remote_code=False, attn_implementation="eager")
    for name, part in module.named_modules():
        if name.endswith(".position_embeddings") and getattr(part, "padding_idx", None) is not None:
            return len(part.weight) - part.padding_idx - 1
    return getattr(config, "max_position_embeddings", None)


class Encoder:
    """Turns texts or images into a model's inputs, as its own tokenizer or image processor does."""

    def __init__(self, name: str, max_length: int | None) -> None:
        self._name = name
        self._lock = threading.Lock()  # A tokenizer keeps its padding and truncation between calls.
        self._has_cut = False
        with library(name) as transformers:
            saved = SavedClassifier(transformers, name)
            self._config, self.takes = saved.config, saved.takes
            if self.takes == "text":
                self._tokenizer = saved.tokenizer()
                model = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(self._config)]
                self._keywords = set(inspect.signature(model.forward).parameters)
                self._positions = _positions(transformers, self._config)
            else:
                # Pillow resizes on every machine, so the pixels do not depend on whether torchvision is installed.
                folder, auto = saved.folder_with("*processor_config.json"), transformers.AutoImageProcessor
                self._processor = auto.from_pretrained(folder, trust_remote_code=False, backend="pil")
        self._max_length = None if max_length is None else whole_number(max_length, "--max-length", 1)
        if self.takes == "text":
            self._check_tokenizer()
        elif max_length is not None:
            raise InputError(f"--max-length counts tokens, but hf:{name} classifies images. Leave it out.")

    @property
    def _limit(self) -> int:
        limits = (self._tokenizer.model_max_length, self._positions, _NO_LIMIT)
        return min(limit for limit in limits if limit is not None and limit > 0)

    def _check_tokenizer(self) -> None:
        tokenizer, name = self._tokenizer, self._name
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # Transformers makes an empty one if it finds none.
            raise InputError(f"hf:{name} has no tokenizer. Write it beside the model with its `save_pretrained`.")
        if tokenizer.pad_token is None:
            raise InputError(
                f"The tokenizer of hf:{name} has no padding token, and texts must be padded to one length. Set its "
                "`pad_token` and the config's `pad_token_id`, and write both to a folder with `save_pretrained`."
            )
        least = tokenizer.num_special_tokens_to_add() + 1
        if self._max_length is not None and not least <= self._max_length <= self._limit:
            raise InputError(
                f"--max-length is {self._max_length}, but hf:{name} takes {least} to {self._limit} tokens."
            )

    def _most_tokens(self, texts: Texts) -> int:
        with self._lock:
            ids = self._tokenizer(list(texts), verbose=False)["input_ids"] if len(texts) else []
        return max([1, *map(len, ids)])

    def longest(self, texts: Texts) -> int:
        """The length to pad to: `max_length`, or else that of the longest text, within the model's limit."""
        return self._max_length or min(self._most_tokens(texts), self._limit)

    def encode_texts(self, texts: Texts, length: int) -> dict[str, np.ndarray]:
        """(B, length) token ids, their mask, and whatever else the tokenizer gives that the model takes."""
        with self._lock:
            encoded = self._tokenizer(
                list(texts), padding="max_length", truncation=True, max_length=length, return_attention_mask=True
            )
        full = [text for text, mask in zip(texts, encoded["attention_mask"], strict=True) if all(mask)]
        if not self._has_cut and self._most_tokens(full) > length:
            self._has_cut = True
            remedy = "That is the model's limit." if length >= self._limit else "Raise --max-length to keep them."
            doubt(
                "texts_cut",
                f"Texts of more than {length} tokens are cut to that length, so their ends are not measured. {remedy}",
            )
        return {key: np.array(values, np.int64) for key, values in encoded.items() if key in self._keywords}

    def encode_images(self, images: list["Image"]) -> dict[str, np.ndarray]:
        """(B, C, H, W) pixel values of Pillow images."""
        mode = "L" if getattr(self._config, "num_channels", 3) == 1 else "RGB"
        pixels = self._processor([image.convert(mode) for image in images])["pixel_values"]
        if len({np.shape(one) for one in pixels}) > 1:
            raise InputError(
                f"The image processor of hf:{self._name} leaves the images at different sizes. Crop them to one shape."
            )
        return {"pixel_values": np.stack(pixels).astype(np.float32, copy=False)}


def open_encoder(model_spec: object, max_length: int | None = None) -> Encoder | None:
    """The encoder of an `hf:` model, or None for any other model."""
    name = hub_name(model_spec)
    return None if name is None else Encoder(name, max_length)
