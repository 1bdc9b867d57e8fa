"""What the checks say about an input: a refusal, a doubt or a note.

A refusal is for an input that is open to two readings, or known to give another quantity. The user may accept it by its
code, and it is then shown with the value as a doubt. A doubt is for a right value that is easy to misread. A note
states a fact, such as a file that was left out.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from concap_scale.errors import ConcapWarning, Doubt, InputError

Topic = Literal["data", "test data", "weights", "run"]
Remark = TypeVar("Remark", bound=str)

REFUSALS = (
    # The model
    "saturated_outputs",
    "several_outputs",
    "not_single_label",
    "gradient_mismatch",
    "untrained_weights",
    "unused_weights",
    "several_state_dicts",
    "bypassed_layer",
    "padding_without_mask",
    "depends_on_padding",
    # What is read
    "left_out",
    "missing_parts",
    "splits_joined",
    "header_guessed",
    "input_guessed",
    "pair_as_rows",
    "batches_as_rows",
    "random_loader",
    "image_depth",
    # Its values and columns
    "unscaled_images",
    "ranges_differ",
    "fill_value",
    "float32_resolution",
    "labels_differ",
    "id_as_feature",
    "label_as_feature",
    "unordered_categories",
    "columns_by_position",
    # Its classes
    "class_numbers",
    "class_order",
    "class_spelling",
    "class_names_unmatched",
    "signed_targets",
    "regression_targets",
    # The run's folder
    "readable_copy",
    # Several runs
    "unlike_runs",
)
DOUBTS = (
    "near_ceiling",
    "near_predictions",
    "kernel_near_identity",
    "kernel_near_constant",
    "one_class",
    "constant_concepts",
    "zero_gradient",
    "chance_accuracy",
    "no_targets",
    "limit_cuts_classes",
    "texts_cut",
    "rounded_matrix",
    "runs_differ",
    "metrics_incomplete",
    "accuracy_explains_gap",
    "same_network",
    "not_converged",
    "underfitted",
)


def _refusal(faults: Sequence[Doubt], first_lines: Sequence[str] = ()) -> InputError:
    """Make one error of several faults, so that the user mends the command once."""
    lines = [*first_lines, *(f"{fault} To measure it as it is, add --accept {fault.code}." for fault in faults)]
    error = InputError("\n".join(lines))
    error.codes = tuple(dict.fromkeys(fault.code for fault in faults))
    return error


def _unaccepted(faults: Iterable[Doubt], accepted: Collection[str]) -> list[Doubt]:
    return [fault for fault in dict.fromkeys(faults) if fault.code not in accepted]


def require_accepted(faults: Iterable[Doubt], accepted: Collection[str]) -> None:
    """Refuse every fault whose code is not among `accepted`."""
    if refused := _unaccepted(faults, accepted):
        raise _refusal(refused)


@dataclass
class Remarks:
    """What was said while the inputs of a run were checked. `faults` wait here until `settle` is called.

    Each remark is about a topic, so that it can go when its topic does: when the test data is replaced, or when a
    series moves on to other weights.
    """

    accepted: set[str] = field(default_factory=set)
    faults: list[Doubt] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    topic: Topic = "run"
    _topics: dict[str, set[Topic]] = field(default_factory=dict)

    def add(self, kind: list[Remark], text: Remark) -> None:
        kind.append(text)
        self._topics.setdefault(text, set()).add(self.topic)

    def select(self, texts: list[Remark], topics: set[Topic]) -> list[Remark]:
        """Return those of the remarks that are about one of the topics."""
        return [text for text in texts if self._topics[text] & topics]

    def keep_only(self, topics: set[Topic]) -> None:
        self.faults = self.select(self.faults, topics)
        self.doubts = self.select(self.doubts, topics)
        self.notes = self.select(self.notes, topics)

    def settle(self) -> None:
        """Refuse the faults that are not accepted. If all are, warn of them and keep them as doubts."""
        faults, self.faults = self.faults, []
        require_accepted(faults, self.accepted)
        for fault in dict.fromkeys(faults):
            self.doubts.append(fault)
            warn(fault)


_remarks: ContextVar[Remarks] = ContextVar("remarks")
_reword: ContextVar[Callable[[str], str | None]] = ContextVar("reword")


def warn(text: str) -> None:
    """Give a `ConcapWarning`, in the wording that `rewording_warnings` asks for on this thread."""
    shown = _reword.get(lambda text: text)(text)
    if shown is not None:
        warnings.warn(shown, ConcapWarning, stacklevel=2)


@contextlib.contextmanager
def rewording_warnings(reword: Callable[[str], str | None]) -> Iterator[None]:
    """Pass each warning that this thread gives inside the block through `reword`, which returns None to drop it.

    The filters of Python's `warnings` could do that too, but they belong to every thread of the process.
    """
    token = _reword.set(reword)
    try:
        yield
    finally:
        _reword.reset(token)


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Drop this package's warnings inside the block, on this thread."""
    return rewording_warnings(lambda _: None)


def refuse(code: str, text: str) -> None:
    """Refuse an input unless the user has accepted `code`. The text names the cause and the way on.

    While remarks are collected the checks go on, with the input as it is, and the refusal is raised with the others.
    """
    fault, remarks = Doubt(code, text), _remarks.get(None)
    if remarks is None:
        raise _refusal([fault])
    remarks.add(remarks.faults, fault)


def refuse_at_once(code: str, text: str) -> None:
    """Like `refuse`, for a fault after which further checks would only judge the wrong thing."""
    if not is_accepted(code):
        raise _refusal([Doubt(code, text)])
    refuse(code, text)


def refuse_all(faults: Iterable[Doubt]) -> None:
    """Call `refuse` for each of the faults that a check has returned."""
    for fault in faults:
        refuse(fault.code, str(fault))


def is_accepted(code: str) -> bool:
    """Whether the user wants an input with this fault measured as it is."""
    return code in _remarks.get(Remarks()).accepted


def doubt(code: str, text: str) -> None:
    """Warn that a right value is easy to misread. A run that is being opened keeps the doubt for its result."""
    found, remarks = Doubt(code, text), _remarks.get(Remarks())
    remarks.add(remarks.doubts, found)
    warn(found)


def note(text: str) -> None:
    """State a fact that casts no doubt, such as a file that was left out, in the result of the run being opened."""
    remarks = _remarks.get(Remarks())
    remarks.add(remarks.notes, text)


@contextlib.contextmanager
def collecting_remarks(accepted: Iterable[str] = ()) -> Iterator[Remarks]:
    """Gather every remark that this thread makes inside the block.

    If bad input ends the block early, the faults found before it join its message, since one may be its cause.
    """
    remarks = Remarks(set(accepted))
    token = _remarks.set(remarks)
    try:
        yield remarks
    except InputError as error:
        refused = _unaccepted(remarks.faults, remarks.accepted)
        if refused:
            joined = _refusal(refused, [str(error)])
            error.args, error.codes = joined.args, (*error.codes, *joined.codes)
        raise
    finally:
        _remarks.reset(token)


@contextlib.contextmanager
def about(topic: Topic) -> Iterator[None]:
    """Mark the remarks that this thread makes inside the block as being about `topic`."""
    remarks = _remarks.get(Remarks())
    before, remarks.topic = remarks.topic, topic
    try:
        yield
    finally:
        remarks.topic = before


def without_paths(text: str, files: Iterable[Path] = ()) -> str:
    """Cut each absolute path in a remark down to its last name, since a run and its report are made to be shared.

    The folders of the known `files` are found even if their names hold spaces.
    """
    folders = {str(path.parent) for file in files for path in (file, file.resolve()) if len(path.parts) > 2}
    shortened = text
    for folder in sorted(folders, key=len, reverse=True):
        shortened = shortened.replace(f"{folder}/", "")
    return re.sub(r"(?<![\w./])/(?:[^\s/]+/)+", "", shortened)
