"""Opens `hf:NAME_OR_FOLDER`: a classifier of transformers, whole or as a PEFT adapter.

Transformers and peft are extras, imported only when used. No code from a model's repository is ever run.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, cast

import torch
from torch import Tensor, nn

from concap_scale.errors import ConcapError, InputError
from concap_scale.models.hub_files import ADAPTER_CONFIG, CONFIG, has_weights, local_folder
from concap_scale.models.weights import some, state_left_out

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_HEAD = re.compile(r"\.(classifier|score)(\.out_proj)?\.weight$")
# Without eager attention, a config could name a kernel to download and run.
_LOADING = {"attn_implementation": "eager", "dtype": torch.float32, "output_loading_info": True}


@contextmanager
def library(name: str) -> Iterator[ModuleType]:
    """The library, with its progress bars and reports off, and its failures turned into one message."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"hf:{name} needs transformers. Run `pip install transformers`.") from error
    logging = transformers.utils.logging
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield transformers
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Could not load hf:{name} ({type(error).__name__}: {detail}). Give a model's name on the Hugging Face "
            "Hub, or a folder to which `save_pretrained` wrote the model and its tokenizer or image processor. "
            "Code from a repository is never run: if you trust it, load the model in a factory of your own."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class SavedClassifier:
    """A classifier as `save_pretrained` wrote it: whole, or as a PEFT adapter with the base model that it names."""

    def __init__(self, transformers: ModuleType, name: str) -> None:
        self._transformers, self.folder = transformers, local_folder(name)
        self.base = name  # It holds the weights that an adapter changes.
        self.adapter: dict[str, Tensor] = {}
        if (self.folder / ADAPTER_CONFIG).is_file():
            self._open_adapter(name)
        self.config = transformers.AutoConfig.from_pretrained(self.folder_with(CONFIG), trust_remote_code=False)
        kind = ", ".join(self.config.architectures or [self.config.model_type])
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

    def _open_adapter(self, name: str) -> None:
        try:
            import peft
        except ImportError as error:
            raise InputError(
                f"hf:{name} holds a PEFT adapter, which needs peft. Run `pip install peft`, or merge the adapter "
                "with `merge_and_unload()` and save the result to a folder of its own."
            ) from error
        config = peft.PeftConfig.from_pretrained(str(self.folder))
        self.adapter = peft.load_peft_weights(str(self.folder), device="cpu")
        if not has_weights(self.folder):
            self.base = "@".join(filter(None, [config.base_model_name_or_path, config.revision]))

    def adapter_has(self, key: str) -> bool:
        return f"base_model.model.{key}" in self.adapter

    def folder_with(self, pattern: str) -> Path:
        """An adapter's folder may leave the config, the tokenizer or the image processor to its base model."""
        return self.folder if not self.adapter or any(self.folder.glob(pattern)) else local_folder(self.base)

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """It pads on the right, where padding moves no token from its position."""
        folder, auto = self.folder_with("tokenizer*"), self._transformers.AutoTokenizer
        return auto.from_pretrained(folder, config=self.config, trust_remote_code=False, padding_side="right")

    def load(self) -> tuple["PreTrainedModel", list[str], list[str]]:
        """The model, the weights that the files lack, and those that it has no place for."""
        auto = "AutoModelForSequenceClassification" if self.takes == "text" else "AutoModelForImageClassification"
        base = local_folder(self.base, with_weights=True)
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
    with library(name) as transformers:
        saved = SavedClassifier(transformers, name)
        module, missing, unused = saved.load()
        if saved.takes == "text":
            # A decoder pools at the last token that is not the config's padding, so that must be the tokenizer's.
            # If the tokenizer also puts that token in every text, the change would move the pooling, and is not made.
            tokenizer = saved.tokenizer()
            if tokenizer.pad_token_id not in (None, *tokenizer("")["input_ids"]):
                module.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if missing:
        raise InputError(
            f"hf:{name} has no values of the right shape for {some(missing)}, so they would be random. "
            "Give a trained classifier."
        )
    # A pooler is rightly left behind, and so is the head of an adapter's base. Other layers may have been trained.
    layers = [key for key in unused if ".pooler." not in key]
    if saved.adapter:
        layers = [key for key in layers if key.startswith(module.base_model_prefix) or saved.adapter_has(key)]
    state_left_out(unused, layers, "Correct the config so that it builds them.")
    return module


def pinned(name: str) -> str:
    """Fetches a model into the cache, and returns the `hf:` text that opens this very revision with no network."""
    with library(name) as transformers:
        saved = SavedClassifier(transformers, name)
        if not Path(name).is_dir():
            name = f"{name.partition('@')[0]}@{saved.folder.name}"
        local_folder(saved.base, with_weights=True)
    return f"hf:{name}"


def in_own_names(module: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renaming that `save_pretrained` does for some models. Any other state comes back as it is."""
    if not type(module).__module__.startswith("transformers.") or state.keys() <= module.state_dict().keys():
        return state
    model = cast("PreTrainedModel", module)
    with library(type(model).__name__):
        try:
            loaded, report = type(model).from_pretrained(None, config=model.config, state_dict=dict(state), **_LOADING)
        except (RuntimeError, ValueError, TypeError, AttributeError):  # The caller says how the weights do not fit.
            return state
    return state if any(report.values()) else loaded.state_dict()
