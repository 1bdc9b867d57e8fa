"""What the readers need to know of the model: its inputs, its classes, and its tokenizer or image processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Text = str | tuple[str, str]  # one text, or a sentence pair


class Encoder(Protocol):
    """A model's own way from raw samples to its inputs, which are arrays by keyword with a row per sample."""

    @property
    def takes(self) -> Literal["text", "image"]: ...

    def longest(self, texts: list[Text]) -> int:
        """The number of tokens to pad these texts to."""

    def encode_texts(self, texts: list[Text], length: int) -> dict[str, np.ndarray]:
        """The inputs for `texts`, padded or cut to `length` tokens."""

    def encode_images(self, images: list["Image"]) -> dict[str, np.ndarray]:
        """The inputs for `images`, which are RGB."""


@dataclass(frozen=True)
class ModelTraits:
    """What a model says of the data that it takes."""

    keywords: Sequence[str] = ()  # of its `forward`, in their order
    takes_any_keyword: bool = False
    padding_id: int | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)
