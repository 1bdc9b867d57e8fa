"""The experiment: small machines are enumerated on seeded instances, extrapolated, and set beside the theory.

P patterns cut the weight space of each branch into cells, and an internal representation is one cell from each branch.
Cells and labels are both coded as P bits: bit mu is set where the unit, or the machine, says -1 to pattern mu.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import comb, log, prod

import numpy as np

from concap_scale.errors import ConcapError, InputError
from concap_scale.weightspace.bayes import learning
from concap_scale.weightspace.machine import Flag, Machine, check_load, check_number, check_whole
from concap_scale.weightspace.random_labels import spectrum, storage

MAX_PATTERNS = 22
MAX_BRANCHES = 64
MAX_CODES = 10**8
MAX_WORK = 4e9
ROWS_AT_ONCE = 8192
PAIRS_AT_ONCE = 2**20
STEP = 1e-20
ROUND_OFF = 1e-14

Arrays = Sequence[np.ndarray]


def cover_count(n_patterns: int, n_weights: int) -> int:
    """Return Cover's count of the cells, for patterns in general position."""
    return 2 * sum(comb(n_patterns - 1, i) for i in range(min(n_weights, n_patterns)))


def enumeration_work(n_patterns: int, n_weights: int) -> int:
    """Return the number of codes that `enumerate_cells` writes."""
    return 2**n_patterns if n_patterns <= n_weights else comb(n_patterns, n_weights - 1) * 2**n_weights


def cell_codes(weights: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the cell of each row of `weights` (S, n), for `patterns` (P, n)."""
    return ((weights @ patterns.T < 0) @ 2.0 ** np.arange(len(patterns))).astype(np.intp)


def enumerate_cells(patterns: np.ndarray) -> np.ndarray:
    """Return the sorted codes of all the cells of `patterns` (P, n), which must be in general position.

    Every cell has an edge on which n - 1 of the patterns give a field of 0. Next to that edge those
    patterns take every sign, and the others keep theirs.
    """
    n_patterns, n_weights = patterns.shape
    if n_patterns <= n_weights:
        return np.arange(2**n_patterns)
    subsets = np.array(list(combinations(range(n_patterns), n_weights - 1)))
    choices = (np.arange(2 ** (n_weights - 1)) >> np.arange(n_weights - 1)[:, None]) & 1
    found = np.zeros(2**n_patterns, bool)
    for start in range(0, len(subsets), ROWS_AT_ONCE):
        block = subsets[start : start + ROWS_AT_ONCE]
        edges = np.linalg.qr(patterns[block].transpose(0, 2, 1), mode="complete").Q[:, :, -1]
        free = 1 << block
        fixed = cell_codes(edges, patterns) & ~free.sum(axis=1)
        found[fixed[:, None] | free @ choices] = True
    return np.flatnonzero(found | found[::-1])  # reversing the table negates the weights


def sample_volumes(patterns: np.ndarray, codes: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Return the share of random weight vectors, each taken with its negation, that falls in each cell."""
    hits = np.zeros(len(codes), np.int64)
    position = np.zeros(2 ** len(patterns), np.intp)
    position[codes] = np.arange(len(codes))
    for start in range(0, n_samples, ROWS_AT_ONCE):
        weights = rng.standard_normal((min(ROWS_AT_ONCE, n_samples - start), patterns.shape[1]))
        hits += np.bincount(position[cell_codes(weights, patterns)], minlength=len(codes))
    return (hits + hits[::-1]) / (2 * n_samples)


def output_code(machine: Machine, cells: Sequence[int], n_patterns: int) -> int:
    """Return the labels that a machine gives when each branch is in the given cell."""
    negative = ((np.array(cells)[:, None] >> np.arange(n_patterns)) & 1).sum(axis=0)
    bits = negative % 2 if machine.is_parity else negative >= machine.majority
    return int(bits @ (1 << np.arange(n_patterns)))


def sum_over(machine: Machine, n_patterns: int, label: int, codes: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """Return the exact number of representations with these labels, and the sum over them of prod_l values[l].

    Branch l has the cells `codes[l]`, (C,), and `values[l]` is (V, C): V sums are taken at once.
    """
    if machine.is_parity:
        return _parity_sum(n_patterns, label, codes, values)
    return _committee_sum(machine.majority - 1, n_patterns, [c ^ label for c in codes], values)


def summation_work(machine: Machine, n_patterns: int, n_cells: int) -> float:
    """Return the expected cost of `sum_over`, in tests of one pair of codes."""
    work = 10.0 * n_patterns * 2**n_patterns * (machine.hidden if machine.is_parity else 1)
    if not machine.is_parity:
        alive = 1.0
        for j in range(1, machine.hidden):
            work += alive * n_cells
            chance = sum(comb(j, wrong) for wrong in range(machine.majority)) / 2**j
            alive = min(j * np.log(n_cells) + n_patterns * np.log(chance), 100)
            alive = float(np.exp(alive))
            work += 100 * alive
    return work


def _spread_over_codes(n_patterns: int, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values` (..., C) spread over all the codes: (..., 2^P)."""
    table = np.zeros((*values.shape[:-1], 2**n_patterns), values.dtype)
    table[..., codes] = values
    return table


def _transform(table: np.ndarray, walsh: bool) -> np.ndarray:
    """Return the Walsh-Hadamard transform of the last axis, or else its sums over supersets. Overwrites `table`."""
    half, spare = table.shape[-1] // 2, np.empty_like(table)
    for _ in range(half.bit_length()):  # each round does the lowest bit and rotates it to the top
        clear, is_set = table[..., 0::2], table[..., 1::2]
        np.add(clear, is_set, out=spare[..., :half])
        spare[..., half:] = clear - is_set if walsh else is_set
        table, spare = spare, table
    return table


def _parity_sum(n_patterns: int, label: int, codes: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """Return `sum_over` for parity. The labels are the XOR of the cells, so it is one entry of an XOR convolution."""
    signs = 1 - 2 * (np.bitwise_count(np.arange(2**n_patterns) & label) & 1).astype(np.int64)
    # int64 may wrap on the way, as long as the total, 2^P times the count, fits.
    fits = prod(len(c) for c in codes[1:]) << n_patterns < 2**63
    counts, sums = signs if fits else signs.astype(object), signs
    for branch_codes, branch_values in zip(codes, values, strict=True):
        ones = np.ones(len(branch_codes), np.int32)
        counts = counts * _transform(_spread_over_codes(n_patterns, branch_codes, ones), walsh=True)
        sums = sums * _transform(_spread_over_codes(n_patterns, branch_codes, branch_values), walsh=True)
    return int(counts.sum()) >> n_patterns, sums.mean(axis=-1)


def _committee_sum(allowed: int, n_patterns: int, wrong: Arrays, values: Arrays) -> tuple[int, np.ndarray]:
    """Return `sum_over` for a committee, in which `allowed` branches may vote against each label.

    `wrong[l]` marks the patterns on which each cell does so. Branches are added one at a time, and a choice is
    dropped as soon as a pattern has too many against it. The last branch must be right wherever the limit has been
    reached, which is a sum over supersets.
    """
    right = wrong[-1] ^ (2**n_patterns - 1)
    last_counts = _transform(_spread_over_codes(n_patterns, right, np.ones(len(right), np.int32)), walsh=False)
    last_sums = _transform(_spread_over_codes(n_patterns, right, values[-1]), walsh=False)

    def extend(branch: int, against: np.ndarray, products: np.ndarray) -> tuple[int, np.ndarray]:
        """Add a branch. `against[j]` marks, for each choice so far, the patterns with over j votes against."""
        if branch == len(wrong) - 1:
            return int(last_counts[against[-1]].sum()), (products * last_sums[:, against[-1]]).sum(axis=1)
        cells = wrong[branch].astype(np.int32)
        count, sums = 0, np.zeros(len(products), products.dtype)
        rows = max(PAIRS_AT_ONCE // len(cells), 1)
        for start in range(0, against.shape[1], rows):
            old, new = np.divmod(np.flatnonzero(against[-1, start : start + rows, None] & cells == 0), len(cells))
            old += start
            grown = against[:, old]
            grown[1:] |= grown[:-1] & cells[new]
            grown[0] |= cells[new]
            more = extend(branch + 1, grown, products[:, old] * values[branch][:, new])
            count, sums = count + more[0], sums + more[1]
        return count, sums

    return extend(0, np.zeros((allowed, 1), np.int32), np.ones((len(values[0]), 1), values[0].dtype))


@dataclass(frozen=True)
class Instance:
    """Entropies in nats per weight. One is None if no solution exists, or if none was sampled."""

    n_r: float | None  # random labels, from the exact count
    n_d: float | None
    g: float | None
    g_r: float | None  # G at the order r that was asked for
    s_g: float | None  # a teacher's labels
    m_d: float | None


def _measure_instance(
    machine: Machine, n_weights: int, n_patterns: int, n_samples: int, r: float, rng: np.random.Generator
) -> Instance:
    """Draw Gaussian patterns for branches of `n_weights` each, then random labels and a teacher's."""
    codes, values, teacher = [], [], []
    for _ in range(machine.hidden):
        patterns = rng.standard_normal((n_patterns, n_weights))
        cells = enumerate_cells(patterns)
        if len(cells) != cover_count(n_patterns, n_weights):
            raise ConcapError(
                f"Found {len(cells)} cells where Cover's formula gives {cover_count(n_patterns, n_weights)}: "
                "these patterns are degenerate to rounding. Use another seed."
            )
        volumes = sample_volumes(patterns, cells, n_samples, rng)
        codes.append(cells)
        teacher.append(int(rng.choice(cells, p=volumes)))
        # v^(1 + i STEP) = v + i STEP v ln v, so one complex sum carries both sum V and sum V ln V.
        log_volumes = np.log(np.where(volumes > 0, volumes, 1))
        values.append(np.stack([volumes * (1 + 1j * STEP * log_volumes), volumes**r]))
    n = machine.hidden * n_weights

    def log_and_entropy(total: complex) -> tuple[float | None, float | None]:
        if total.real < ROUND_OFF:
            return None, None
        return log(total.real) / n, (log(total.real) - float(total.imag / STEP / total.real)) / n

    count, (first, power) = sum_over(machine, n_patterns, int(rng.integers(2**n_patterns)), codes, values)
    g, n_d = log_and_entropy(first) if count else (None, None)
    resolved = count and power.real > ROUND_OFF * np.prod([v[1].real.sum() for v in values])
    label = output_code(machine, teacher, n_patterns)
    log_volume, m_d = log_and_entropy(sum_over(machine, n_patterns, label, codes, [v[:1] for v in values])[1][0])
    return Instance(
        n_r=log(count) / n if count else None,
        n_d=n_d,
        g=g,
        g_r=log(power.real) / n if resolved else None,
        s_g=None if log_volume is None else -log_volume,
        m_d=m_d,
    )


@dataclass(frozen=True)
class FiniteSizeMean:
    """One quantity at one size. With `size` None it is the value at 1/n = 0 of a straight line in 1/n."""

    quantity: str
    size: int | None  # n, the weights of one branch
    mean: float | None
    error: float | None  # the standard error over instances; it leaves out the bias of the straight line
    empty: float | None  # the share of the instances that gave no value
    cover: float | None  # for n_r: the logarithm of the mean count, C^K / 2^P, at this size
    theory: float | None  # at n = infinity
    flags: tuple[Flag, ...]


def experiment(
    machine: Machine,
    alpha: float,
    sizes: Iterable[int] | None = None,
    *,
    instances: int = 20,
    samples: int = 200_000,
    r: float = 2.0,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> list[FiniteSizeMean]:
    """Enumerate `instances` machines at each of `sizes` weights per branch.

    By default the sizes are the four smallest that can be enumerated. Each branch's volumes come from
    `samples` random weight vectors. `progress` is called with the instances done and their total.
    """
    alpha = check_load(alpha)
    check_whole("the number of hidden units to enumerate", machine.hidden, 2, MAX_BRANCHES)
    instances = check_whole("the number of instances", instances, 2, 10**6)
    samples = check_whole("the number of samples", samples, 1000, 10**9)
    seed = check_whole("the seed", seed, 0, 2**63)
    r = check_number("the order r (sampling misses the small volumes that count below 1)", r, 1, 4)
    chosen = _check_sizes(machine, alpha, sizes)

    measured: dict[int, list[Instance]] = {size: [] for size in chosen}
    for done, (size, index) in enumerate(product(chosen, range(instances)), 1):
        rng = np.random.default_rng([seed, size, index])
        measured[size].append(_measure_instance(machine, size, _count_patterns(machine, alpha, size), samples, r, rng))
        if progress:
            progress(done, instances * len(chosen))

    stored, learnt, (moment,) = storage(machine, alpha), learning(machine, alpha), spectrum(machine, alpha, [r])
    theories = {
        "n_r": (stored.n_r, stored.flags),
        "n_d": (stored.n_d, stored.flags),
        "g": (stored.g, stored.flags),
        "g_r": (moment.g, moment.flags),
        "s_g": (learnt.s_g, learnt.flags),
        "m_d": (learnt.m_d, learnt.flags),
    }
    means = []
    for name, (theory, raised) in theories.items():
        rows = []
        for size in chosen:
            cover = _log_mean_count(machine, alpha, size) if name == "n_r" else None
            mean, error, empty = _average([getattr(instance, name) for instance in measured[size]])
            own_flags = (*raised, Flag.EMPTY_INSTANCES) if empty else raised
            rows.append(FiniteSizeMean(name, size, mean, error, empty, cover, theory, own_flags))
        means += rows
        if name != "n_r":  # its approach has a term in ln(n) / n, so `cover` stands in for the line
            means += extrapolate_in_size(rows)
    return means


def extrapolate_in_size(rows: Sequence[FiniteSizeMean]) -> list[FiniteSizeMean]:
    """Return the intercept of the least-squares line in 1/n, or nothing if fewer than two sizes have an error."""
    points = [(1 / row.size, row.mean, row.error) for row in rows if row.size and row.error is not None]
    if len(points) < 2:
        return []
    inverse, means, errors = np.array(points).T
    weights = np.linalg.pinv(np.vander(inverse, 2))[1]
    mean, error = float(weights @ means), float(np.linalg.norm(weights * errors))
    raised = tuple(flag for flag in Flag if any(flag in row.flags for row in rows))
    return [FiniteSizeMean(rows[0].quantity, None, mean, error, None, None, rows[0].theory, raised)]


def _average(found: Sequence[float | None]) -> tuple[float | None, float | None, float]:
    """Return the mean of the instances' values, its standard error, and the share of them that gave none."""
    values = [value for value in found if value is not None]
    mean = float(np.mean(values)) if values else None
    error = float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
    return mean, error, (len(found) - len(values)) / len(found)


def _log_mean_count(machine: Machine, alpha: float, size: int) -> float:
    n_patterns, k = _count_patterns(machine, alpha, size), machine.hidden
    return (k * log(cover_count(n_patterns, size)) - n_patterns * log(2)) / (k * size)


def _count_patterns(machine: Machine, alpha: float, size: int) -> int:
    return round(alpha * machine.hidden * size)


def _find_obstacle(machine: Machine, alpha: float, size: int) -> str | None:
    """Return why this size cannot be enumerated, if it cannot."""
    exact, n_patterns = alpha * machine.hidden * size, _count_patterns(machine, alpha, size)
    if n_patterns > MAX_PATTERNS:
        return f"needs {exact:g} patterns, and memory grows as 2^P: the limit is {MAX_PATTERNS}"
    if n_patterns < 1 or abs(exact - n_patterns) > 1e-3:
        return f"needs alpha K n = {exact:g} patterns, which is not a positive whole number"
    if (codes := enumeration_work(n_patterns, size)) > MAX_CODES:
        return f"needs {codes:.1e} steps to list one branch's cells, and the limit is {MAX_CODES:.0e}"
    if (work := summation_work(machine, n_patterns, cover_count(n_patterns, size))) > MAX_WORK:
        return f"needs {work:.1e} steps to combine the branches, and the limit is {MAX_WORK:.0e}"
    return None


def _check_sizes(machine: Machine, alpha: float, sizes: Iterable[int] | None) -> list[int]:
    possible = [size for size in range(2, 65) if _find_obstacle(machine, alpha, size) is None]
    if possible:
        advice = f"At this load the sizes that can be enumerated are {', '.join(map(str, possible))}."
    else:
        advice = (
            f"No size can be at this load: choose one for which alpha K n is a whole number from 1 to {MAX_PATTERNS}, "
            "or fewer hidden units."
        )
    if sizes is None:
        sizes = possible[:4] or [2]
    chosen = sorted({check_whole("the size n (weights per branch)", size, 2, 1000) for size in sizes})
    if not chosen:
        raise InputError(f"Found no size to enumerate; expected at least one. {advice}")
    for size in chosen:
        if obstacle := _find_obstacle(machine, alpha, size):
            raise InputError(f"The size n = {size} cannot be enumerated: it {obstacle}. {advice}")
    return chosen
