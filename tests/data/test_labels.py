import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.data.matrices import renumber, scan_labels
from concap_scale.data.sources import open_array
from concap_scale.errors import InputError


def scan(values):
    with open_array(values) as dataset:
        return scan_labels(dataset)


@given(st.sets(st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 300), min_size=1, max_size=12), st.integers(0, 9))
def test_any_ids_become_their_ranks(ids, seed):
    labels = np.random.default_rng(seed).choice(np.array(sorted(ids), np.int64), (7, 5))
    expected_ids, ranks = np.unique(labels, return_inverse=True)
    found, out = scan(labels), np.empty(labels.shape, np.uint8)
    renumber(labels, found.ids, out)
    assert found.ids == expected_ids.tolist()
    np.testing.assert_array_equal(out, ranks)


def test_an_id_first_seen_in_a_late_block_is_found():
    labels = np.tile(np.array([0, 2], np.uint8), (1500, 1000))
    labels[-1, -1] = 1
    assert scan(labels).ids == [0, 1, 2]


def test_the_fingerprint_is_of_the_values():
    labels = np.random.default_rng(0).integers(0, 2, (6, 9))
    forms = [labels.astype(kind) for kind in ("?", "u1", ">i4", "f2", "f8")] + [np.asfortranarray(labels)]
    assert len({scan(form).fingerprint for form in forms}) == 1
    assert len({scan(form).fingerprint for form in (labels, 1 - labels, -labels, labels.reshape(9, 6))}) == 4


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 1], [0.5, 1]], r"Label \[1, 0\] is 0.5"),
        ([[0, np.nan]], "NaN"),
        ([0, 1, 2], "Expected N x M"),
        (np.arange(70_000).reshape(2, -1), "more than 65,536"),
    ],
)
def test_what_is_not_a_label_matrix_is_refused(labels, message):
    with pytest.raises(InputError, match=message):
        scan(np.array(labels))
