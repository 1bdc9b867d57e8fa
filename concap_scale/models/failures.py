"""Words what goes wrong with a model, and turns the exceptions of a model or a library into refusals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from concap_scale.errors import ConcapError, InputError
from concap_scale.remarks import note, refuse

# A model raises one of these when it is given points that it cannot take.
MODEL_FAILURES = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, AssertionError, torch.jit.Error)
BAD_TOKEN = "A token id is outside its vocabulary, or a sequence is too long. Use the model's own tokenizer."
_MAX_LISTED = 8


def list_some(names: Iterable[object]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    texts = list(map(str, names))
    rest = len(texts) - _MAX_LISTED
    return ", ".join(texts[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def describe_error(error: Exception) -> str:
    """Return the type of an exception, and the one line of its text that gives the cause."""
    lines = str(error).strip().splitlines() or [""]
    cause = lines[-1] if "TorchScript" in lines[0] else lines[0]  # TorchScript puts a traceback first.
    return f"{type(error).__name__}: {cause}"


@contextmanager
def explaining_failures(explain: Callable[[Exception], str]) -> Iterator[None]:
    """Turn an exception from someone else's code into an `InputError`, whose text `explain` gives."""
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InputError(explain(error)) from error


def not_a_network(found: str) -> InputError:
    """Return the refusal of a model that is not torch's, such as one of scikit-learn or ONNX."""
    return InputError(
        f"{found}. The measure needs the gradients of class scores in the input, which it takes from a PyTorch model. "
        "Convert a scikit-learn, ONNX or Keras network to torch (trees have no gradient), or give its tangents to "
        "`concap entropy --concepts`. With no gradients, `concap entropy --labels` takes a table of predictions, "
        "and `concap entropy --embeddings` one of features."
    )


def report_unused(names: Sequence[str], layers: Sequence[str], advice: str, count: int | None = None) -> None:
    """Note the saved tensors that the model does not use, and refuse if some of them are `layers`."""
    if names:
        note(f"Tensors in the weights that the model does not use ({count or len(names):,}): {list_some(names)}.")
    if layers:
        refuse(
            "unused_weights",
            f"The weights hold {list_some(layers)}, which the model has no place for, so it is a smaller network "
            f"than the one that was saved. {advice}",
        )
