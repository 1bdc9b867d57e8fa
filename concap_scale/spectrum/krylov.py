"""Block Lanczos with full reorthogonalisation: one step is one pass and one checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.protocols import Checkpoint, Operator
from concap_scale.spectrum.quadrature import Quadrature, entropy_terms, refuse_if_indefinite
from concap_scale.spectrum.tall import cholesky_q, column_norms, gram, project_out, side_by_side, times, with_noise

WIDTH = 64  # probes in a batch
RESIDUAL = 1e-3  # relative, for a Ritz value to count exactly; 5e-2 biases the estimate by five standard errors
SEPARATION = 0.95
HEALTHY = 1 / 16  # a product that keeps this much in every direction is far from breakdown, and needs only one QR
SIDE_BY_SIDE_DEPTH = 24  # deeper, two eigenproblems at once would set the run's peak memory
BLOCKS_AT_ONCE = 4  # of the basis in one projection, and so in memory even without a cache


@dataclass(frozen=True, eq=False)
class Deflation:
    """Eigenpairs that are known already, and that the probes stay clear of."""

    values: np.ndarray
    vectors: np.ndarray
    name: str = ""  # keeps apart the checkpoints of different deflations


@dataclass(frozen=True, eq=False)
class Reading:
    """What one batch of probes says at one depth."""

    rule: Quadrature
    residuals: np.ndarray  # of the Ritz values that count exactly
    samples: np.ndarray  # Gauss estimates of the entropy in bits, one per probe
    gap: float  # Gauss minus Gauss-Radau: the truth lies between them
    rounding: float  # bits that rounding may have added, by lifting null eigenvalues above 0


class Krylov:
    """The Krylov space of one batch of probes. Steps that the checkpoint holds are read, not computed."""

    def __init__(
        self,
        operator: Operator,
        checkpoint: Checkpoint,
        seed: int,
        batch: int,
        cache_bytes: int,
        deflation: Deflation | None = None,
    ) -> None:
        self._operator, self._checkpoint, self._seed, self._batch = operator, checkpoint, seed, batch
        self._deflation = deflation or Deflation(np.empty(0), np.empty((operator.size, 0), np.float32))
        self._blocks_to_keep = cache_bytes // (4 * WIDTH * operator.size)
        self._kept: list[np.ndarray] = []  # the first blocks of the basis; the others are read when needed
        self._columns: list[np.ndarray] = []  # R of the probes, then T's block columns, each above its R
        self.step()

    @property
    def depth(self) -> int:
        return len(self._columns) - 1

    def step(self) -> None:
        index = len(self._columns)
        record = self._checkpoint.load(self._name(index))
        if record is None:
            record = self._compute(index)
            self._checkpoint.save(self._name(index), record)
        self._newest = record["basis"]
        self._columns.append(record["coefficients"])
        if len(self._kept) < self._blocks_to_keep:
            self._kept.append(self._newest)

    def _name(self, index: int) -> str:
        return f"{self._deflation.name}batch{self._batch}-step{index}"

    def _compute(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self._seed, self._batch, index])
        if index == 0:
            w = 2 * rng.integers(0, 2, (self._operator.size, WIDTH), np.int8).astype(np.float32) - 1
        else:
            w = self._operator.multiply(self._newest).astype(np.float32)
        scale = column_norms(w).max()
        if not np.isfinite(scale):
            raise ConcapError("a product with the similarity matrix was not finite; check it with `concap verify`")
        # All but rounding lies along the last two blocks, so only the second projection needs the whole basis.
        coefficients = self._project(w, first=max(0, index - 2)) + self._project(w)
        products = gram(w, w)
        if np.linalg.eigvalsh(products)[0] > (HEALTHY * scale) ** 2:
            coupling = np.linalg.cholesky(products).T
            block = times(w, np.linalg.inv(coupling))
        else:
            block = cholesky_q(with_noise(w, scale, rng))
            self._project(block)
            block = cholesky_q(block)
            coupling = gram(block, w)
        return {"basis": block, "coefficients": np.vstack([coefficients, coupling])}

    def _block(self, index: int) -> np.ndarray:
        if index < len(self._kept):
            return self._kept[index]
        if index == self.depth:
            return self._newest
        record = self._checkpoint.load(self._name(index))
        if record is None:
            raise ConcapError(f"checkpoint {self._name(index)} disappeared; resume to compute it again")
        return record["basis"]

    def _project(self, w: np.ndarray, first: int = 0) -> np.ndarray:
        """Take out of `w`, in place, its part in the basis from block `first` on, and return its coefficients."""
        if len(self._deflation.values):
            project_out(w, [self._deflation.vectors])
        coefficients = np.zeros((len(self._columns), WIDTH, WIDTH))
        for start in range(first, len(coefficients), BLOCKS_AT_ONCE):
            group = range(start, min(start + BLOCKS_AT_ONCE, len(coefficients)))
            coefficients[group] = project_out(w, [self._block(index) for index in group])
        return coefficients.reshape(-1, WIDTH)

    def read(self) -> Reading:
        size = self.depth * WIDTH
        t = np.zeros((size, size))
        for index, column in enumerate(self._columns[1:], 1):
            t[: index * WIDTH, (index - 1) * WIDTH : index * WIDTH] = column[:-WIDTH]
        t = np.triu(t) + np.triu(t, 1).T
        coupling = self._columns[-1][-WIDTH:]
        if self.depth <= SIDE_BY_SIDE_DEPTH:
            gauss, radau = side_by_side(lambda: np.linalg.eigh(t), lambda: _radau_if_definite(t, coupling))
        else:
            gauss, radau = np.linalg.eigh(t), None
        theta, y = gauss[0][::-1], gauss[1][:, ::-1]
        g = coupling @ y[-WIDTH:]  # rho u - theta u, for each Ritz vector u, in the next block's terms
        residuals = np.linalg.norm(g, axis=0)
        weights = self._weights(y)
        refuse_if_indefinite(theta, weights.mean(axis=1))
        if radau is None or theta[-1] < 1e-14:
            usable = np.abs(theta) >= 1e-14  # null directions are skipped; shifting them would bias the rule
            radau = _radau(t, coupling, (g[:, usable] / theta[usable]) @ g[:, usable].T)
        gap = np.mean(entropy_terms(theta) @ weights - entropy_terms(radau[0]) @ self._weights(radau[1]))

        # Rounding scatters null eigenvalues to both sides, and only one side counts. The other shows how far.
        rounding = float(entropy_terms(-theta) @ weights.mean(axis=1))

        head = _count_converged(theta, residuals)
        known = np.concatenate([self._deflation.values, theta[:head]])
        rule = Quadrature(self._operator.size, known, theta[head:].copy(), weights[head:])
        return Reading(rule, residuals[:head], rule.samples(entropy_terms), float(gap), rounding)

    def _weights(self, eigenvectors: np.ndarray) -> np.ndarray:
        return (eigenvectors[:WIDTH].T @ self._columns[0]) ** 2


def _radau(t: np.ndarray, coupling: np.ndarray, corner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenpairs of T with one more block. With `corner = R T^-1 R^T`, WIDTH of the nodes fall on 0."""
    extended = np.pad(t, (0, WIDTH))
    extended[-WIDTH:, -2 * WIDTH :] = np.hstack([coupling, corner])
    return np.linalg.eigh(extended, UPLO="L")


def _radau_if_definite(t: np.ndarray, coupling: np.ndarray) -> Any:
    """A Cholesky factor gives the corner without T's eigenpairs, so that both rules can be solved at once."""
    try:
        half = np.linalg.solve(np.linalg.cholesky(t)[-WIDTH:, -WIDTH:], coupling.T)
    except np.linalg.LinAlgError:
        return None
    return _radau(t, coupling, half.T @ half)


def _count_converged(theta: np.ndarray, residuals: np.ndarray) -> int:
    """How many of the descending Ritz values are eigenvalues, with none missing between them.

    A block sees at most WIDTH copies of an eigenvalue. A value that fills the block may have more.
    """
    below = np.concatenate([theta[WIDTH - 1 :], np.full(WIDTH - 1, np.inf)])
    return int(np.argmin((residuals < RESIDUAL * theta) & (below < SEPARATION * theta)))
