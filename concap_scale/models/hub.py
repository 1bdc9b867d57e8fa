"""Opens `hf:NAME_OR_FOLDER`: a classifier of transformers or timm, with its tokenizer or image processor.

It may be saved whole or as a PEFT adapter. Transformers, timm and peft are extras, imported only when used. No code
from a model's repository is ever run.
"""

import inspect
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from concap_scale.errors import InputError, whole_number
from concap_scale.factories import parse_hub_name
from concap_scale.models.failures import describe_error, explaining_failures, list_some, report_unused
from concap_scale.remarks import doubt

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Texts = Sequence[str | tuple[str, str]]  # A pair is one sample of two sentences.

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.spm", "*.tiktoken", "adapter_model.*")
_HUB_SECONDS = 5
_TIMM = "timm_wrapper"  # Transformers gives this model type to every model of timm.
BASE_COMMIT = ":base="  # After an adapter's name, this gives the commit of its base model.

_HEAD = re.compile(r"\.(classifier|score)(\.out_proj)?\.weight$")
# Without eager attention, a config could name a kernel to download and run.
_LOADING = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}
_NO_LIMIT = 1_000_000  # A tokenizer with no limit of its own gives a far larger number.
_ADVICE = (
    "Give a model's name on the Hugging Face Hub, or a folder to which `save_pretrained` wrote the model and its "
    "tokenizer or image processor. Code from a repository is never run: if you trust it, load the model in a factory "
    "of your own."
)


def _find_folder(name: str, *, with_weights: bool = False) -> Path:
    """Return the user's own `FOLDER`, or the snapshot of `NAME` or `NAME@REVISION` in the Hub's cache.

    A full commit hash is read from the cache alone, so that a job on a node with no network never waits for the Hub.
    """
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import constants, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    if re.fullmatch("[0-9a-f]{40}", revision):
        reason = "a commit is never downloaded"
    else:
        reason = _download(repository, revision or None, with_weights)
    for file in (_CONFIG, _ADAPTER_CONFIG):
        found = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(found, str) and (_has_weights(Path(found).parent) or not with_weights):
            return Path(found).parent
    command = f"hf download {repository} --revision {revision or 'main'}"
    raise InputError(
        f"hf:{name} is not a folder, and the cache {constants.HF_HUB_CACHE} does not hold it whole ({reason}). "
        f"Check the name, and fetch it with `{command}` on a machine that has a network and shares that cache."
    )


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _download(repository: str, revision: str | None, with_weights: bool) -> str:
    """Bring the cache up to date if the Hub answers. Return the reason to give if the model is still not there."""
    from huggingface_hub import errors, model_info, snapshot_download

    try:
        listed = model_info(repository, revision=revision, timeout=_HUB_SECONDS).siblings or []
    except (OSError, errors.HTTPError) as error:
        return f"asking the Hub gave {type(error).__name__}"
    files = [file.rfilename for file in listed if "/" not in file.rfilename]
    wanted = list(_SMALL_FILES)
    if with_weights:
        wanted += [pattern for pattern in _WEIGHTS if any(fnmatch(file, pattern) for file in files)][:1]
    snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
    return "the Hub has no model of transformers under that name"


@contextmanager
def _using_transformers(name: str) -> Iterator[ModuleType]:
    """Yield the library with its progress bars and reports off, and turn its failures into one message."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"hf:{name} needs transformers. Run `pip install transformers`.") from error
    logging = transformers.utils.logging
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        with explaining_failures(lambda error: f"Could not load hf:{name} ({describe_error(error)}). {_ADVICE}"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _require_timm(name: str) -> None:
    """Refuse a model of timm unless timm imports. Transformers would hide the cause."""
    try:
        import timm  # noqa: F401
    except (ImportError, RuntimeError) as error:  # A torchvision for another build of torch raises the second.
        raise InputError(
            f"hf:{name} is a model of timm, which cannot be imported ({describe_error(error)}). "
            "Run `pip install timm`, with a torchvision from the same index and release as your torch."
        ) from error


class _SavedClassifier:
    """A classifier as `save_pretrained` wrote it: whole, or as a PEFT adapter with the base model that it names."""

    def __init__(self, transformers: ModuleType, name: str) -> None:
        name, _, base_commit = name.partition(BASE_COMMIT)
        self.name, self._transformers, self.folder = name, transformers, _find_folder(name)
        self.base = name  # It holds the weights that an adapter changes.
        self.adapter: dict[str, Tensor] = {}
        if (self.folder / _ADAPTER_CONFIG).is_file():
            self._open_adapter(name, base_commit)
        folder = self.folder_with(_CONFIG)
        if transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type") == _TIMM:
            _require_timm(name)
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = ", ".join(self.config.architectures or [self.config.model_type])
        if kind == _TIMM:  # Timm's own config names no class of transformers.
            kind = "TimmWrapperForImageClassification" if self.config.num_labels else "backbone with no head"
            if self.config.model_args:  # Transformers passes the number of classes itself, and fails on a second one.
                self.config.model_args.pop("num_classes", None)
        heads = [weight for key, weight in self.adapter.items() if _HEAD.search(key)]
        if heads:  # The base model's config may know nothing of the head that was trained with the adapter.
            self.config.num_labels = len(heads[0])
        elif "ForSequenceClassification" not in kind and "ForImageClassification" not in kind:
            raise InputError(
                f"hf:{name} is a {kind}, not an image or sequence classifier. Give a fine-tuned classifier, "
                "or a factory whose model returns one row of logits per sample."
            )
        takes_images = type(self.config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        self.takes: Literal["text", "image"] = "image" if takes_images and "ForSequence" not in kind else "text"

    def _open_adapter(self, name: str, base_commit: str) -> None:
        try:
            import peft
        except ImportError as error:
            raise InputError(
                f"hf:{name} holds a PEFT adapter, which needs peft. Run `pip install peft`, or merge the adapter "
                "with `merge_and_unload()` and save the result to a folder of its own."
            ) from error
        config = peft.PeftConfig.from_pretrained(str(self.folder))
        self.adapter = peft.load_peft_weights(str(self.folder), device="cpu")
        if not _has_weights(self.folder):
            self.base = "@".join(filter(None, [config.base_model_name_or_path, base_commit or config.revision]))

    def adapter_has(self, key: str) -> bool:
        return f"base_model.model.{key}" in self.adapter

    def folder_with(self, pattern: str) -> Path:
        """Return the folder with such a file. An adapter may leave the config or the tokenizer to its base model."""
        return self.folder if not self.adapter or any(self.folder.glob(pattern)) else _find_folder(self.base)

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Load the tokenizer, set to pad on the right, where padding moves no token from its position."""
        folder, auto = self.folder_with("tokenizer*"), self._transformers.AutoTokenizer
        return auto.from_pretrained(folder, config=self.config, trust_remote_code=False, padding_side="right")

    def load(self) -> tuple["PreTrainedModel", list[str], list[str]]:
        """Return the model, the weights that the files lack, and those that it has no place for."""
        auto = "AutoModelForSequenceClassification" if self.takes == "text" else "AutoModelForImageClassification"
        base = _find_folder(self.base, with_weights=True)
        module, report = getattr(self._transformers, auto).from_pretrained(
            str(base), config=self.config, trust_remote_code=False, ignore_mismatched_sizes=True, **_LOADING
        )
        lacking = [*report["missing_keys"], *(key for key, _, _ in report["mismatched_keys"])]
        missing = [key for key in lacking if not self.adapter_has(key)]
        unused = list(report["unexpected_keys"])
        if self.adapter and base != self.folder:  # Transformers itself loads an adapter that lies beside the weights.
            added = module.load_adapter(str(self.folder))
            missing += added.missing_keys
            unused += added.unexpected_keys
        return module, sorted(missing), sorted(unused)


def load_classifier(name: str) -> nn.Module:
    with _using_transformers(name) as transformers:
        saved = _SavedClassifier(transformers, name)
        module, missing, unused = saved.load()
        if saved.takes == "text":
            # A decoder pools at the last token that is not the config's padding, so that must be the tokenizer's.
            # If the tokenizer also puts that token in every text, the change would move the pooling, and is not made.
            tokenizer = saved.load_tokenizer()
            if tokenizer.pad_token_id not in (None, *tokenizer("")["input_ids"]):
                module.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if missing:
        raise InputError(
            f"hf:{name} has no values of the right shape for {list_some(missing)}, so they would be random. "
            "Give a trained classifier."
        )
    # A pooler is rightly left behind, and so is the head of an adapter's base. Other layers may have been trained.
    layers = [key for key in unused if ".pooler." not in key]
    if saved.adapter:
        layers = [key for key in layers if key.startswith(module.base_model_prefix) or saved.adapter_has(key)]
    report_unused(unused, layers, "Correct the config so that it builds them.")
    return module


def pin_revision(name: str) -> str:
    """Fetch a model into the cache, and return the `hf:` text that opens this very revision with no network.

    That of an adapter also names the commit of its base model.
    """
    with _using_transformers(name) as transformers:
        saved = _SavedClassifier(transformers, name)
        name, base = saved.name, _find_folder(saved.base, with_weights=True)
        if not Path(name).is_dir():
            name = f"{name.partition('@')[0]}@{saved.folder.name}"
        if saved.base != saved.name and not Path(saved.base).is_dir():
            name += BASE_COMMIT + base.name
    return f"hf:{name}"


def restore_own_names(module: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming that `save_pretrained` does for some models. Any other state comes back as it is."""
    if not type(module).__module__.startswith("transformers.") or state.keys() <= module.state_dict().keys():
        return state
    model = cast("PreTrainedModel", module)
    with _using_transformers(type(model).__name__):
        try:
            loaded, report = type(model).from_pretrained(None, config=model.config, state_dict=dict(state), **_LOADING)
        except (RuntimeError, ValueError, TypeError, AttributeError):  # The caller says how the weights do not fit.
            return state
    return state if any(report.values()) else loaded.state_dict()


def _count_positions(transformers: ModuleType, config: object) -> int | None:
    """Return how many tokens the model has positions for. RoBERTa and its kin count from after the padding id."""
    with torch.device("meta"):
        auto = transformers.AutoModelForSequenceClassification
        module = auto.from_config(config, trust_remote_code=False, attn_implementation="eager")
    for name, part in module.named_modules():
        if name.endswith(".position_embeddings") and getattr(part, "padding_idx", None) is not None:
            return len(part.weight) - part.padding_idx - 1
    return getattr(config, "max_position_embeddings", None)


class HubEncoder:
    """Turns texts or images into a model's inputs, as its own tokenizer or image processor does."""

    def __init__(self, name: str, max_length: int | None) -> None:
        self._name = name
        self._lock = threading.Lock()  # A tokenizer keeps its padding and truncation between calls.
        self._has_cut = False
        with _using_transformers(name) as transformers:
            saved = _SavedClassifier(transformers, name)
            self._config, self.takes = saved.config, saved.takes
            if self.takes == "text":
                self._tokenizer = saved.load_tokenizer()
                model = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(self._config)]
                self._keywords = set(inspect.signature(model.forward).parameters)
                limits = (self._tokenizer.model_max_length, _count_positions(transformers, self._config), _NO_LIMIT)
                self._limit = min(limit for limit in limits if limit is not None and limit > 0)
            else:
                # Pillow resizes on every machine, so the pixels do not depend on whether torchvision is installed.
                folder, auto = saved.folder_with("*processor_config.json"), transformers.AutoImageProcessor
                self._processor = auto.from_pretrained(folder, trust_remote_code=False, backend="pil")
        self._max_length = None if max_length is None else whole_number(max_length, "--max-length", 1)
        if self.takes == "text":
            self._check_tokenizer()
        elif max_length is not None:
            raise InputError(f"--max-length counts tokens, but hf:{name} classifies images. Leave it out.")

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
        """Return the length to pad to: `max_length`, or else that of the longest text, within the model's limit."""
        return self._max_length or min(self._most_tokens(texts), self._limit)

    def encode_texts(self, texts: Texts, length: int) -> dict[str, np.ndarray]:
        """Return (B, length) token ids, their mask, and whatever else the tokenizer gives that the model takes."""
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
        """Return the (B, C, H, W) pixel values of Pillow images."""
        n_channels = getattr(self._config, "num_channels", 3)
        if self._config.model_type == _TIMM:
            n_channels = self._processor.data_config["input_size"][0]
        mode = "L" if n_channels == 1 else "RGB"
        pixels = self._processor([image.convert(mode) for image in images])["pixel_values"]
        if len({np.shape(one) for one in pixels}) > 1:
            raise InputError(
                f"The image processor of hf:{self._name} leaves the images at different sizes. Crop them to one shape."
            )
        return {"pixel_values": np.stack(pixels).astype(np.float32, copy=False)}


def open_encoder(model_spec: object, max_length: int | None = None) -> HubEncoder | None:
    """Return the encoder of an `hf:` model, or None for any other model."""
    name = parse_hub_name(model_spec)
    return None if name is None else HubEncoder(name, max_length)
