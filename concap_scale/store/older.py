"""Says how the arrays and documents of earlier releases differ. They are never converted on disk.

Runs from before release 0.3.0 were also checked less. `Manifest.is_strict` is false for them, and what would now be
refused is then only doubted.
"""

from pathlib import Path
from typing import Any, NamedTuple

from concap_scale.store.records import Records

UNCODED = "uncoded"
ANSWER = "answer"  # Release 0.1.0 gave an analysis's answer this name, and stored only its estimate.


class Format(NamedTuple):
    """What the runs of one format have."""

    label_checks: bool  # Otherwise only what the checks said is kept, among the doubts.
    joint_classes: bool  # Otherwise every class has a spectrum of its own.
    extrapolation: bool  # Otherwise a sample of the points is solved on one half of them only.
    sharded_labels: bool
    sealed_shards: bool  # Otherwise each chunk of any other array is a file, and `predictions` are cut by the batch.


RUN_FORMATS = {
    1: Format(False, False, False, False, False),
    2: Format(True, True, True, True, False),
    3: Format(True, True, True, True, True),
}


def current_manifest(document: dict[str, Any]) -> dict[str, Any]:
    """Give each doubt a code, and turn the two faults of test data that were stored as fields into doubts."""
    codes = document.get("doubt_codes") or [UNCODED] * len(document.get("doubts", ()))
    test, doubts = document.get("held_out") or {}, {}
    if test.get("n_beyond"):
        doubts["class_numbers"] = (
            f"{test['n_beyond']:,} of the {test['n_points']:,} test targets are above "
            f"{document['problem']['n_classes'] - 1}, the model's last class, and count as errors. "
            "Give them in the model's class numbers."
        )
    if test.get("other_depth"):
        doubts["ranges_differ"] = (
            "Only one of the data and the test data is stored as bytes, yet both get the same --scale. Check that "
            "their values have the same range, or the gap is wrong."
        )
    remarks = {test["fingerprint"]: {"doubts": list(doubts.values()), "doubt_codes": list(doubts)}} if doubts else {}
    return {"doubts": [], "test_remarks": remarks} | document | {"doubt_codes": codes}


def current_request(document: dict[str, Any]) -> dict[str, Any]:
    """Say that a request of release 0.1.0 did not ask for the context."""
    return {"context": False} | document


def current_inputs(document: dict[str, Any]) -> dict[str, Any]:
    """Allow pickles for a model file that a release before 0.3.0 opened without asking."""
    model = document.get("model")
    if "output_key" not in document and isinstance(model, str) and Path(model).is_file():
        return document | {"allow_pickle": True}
    return document


def former_answer(records: Records) -> dict[str, Any] | None:
    """Return the answer that an analysis of release 0.1.0 stored, in the form of today's."""
    stored = records.document(ANSWER)
    if stored is None:
        return None
    return stored | {"entropy": stored, "solver": "exact" if stored["exact"] else "lanczos"}
