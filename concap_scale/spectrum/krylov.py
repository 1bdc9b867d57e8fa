"""Block Lanczos with full reorthogonalisation: one step is one pass and one checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.protocols import Checkpoint, Operator
from concap_scale.spectrum.quadrature import Quadrature, entropy_terms, refuse_if_indefinite
from concap_scale.spectrum.tall import cholesky_q, column_norms, gram, with_noise

WIDTH = 64  # probes in a batch
RESIDUAL = 1e-3  # relative, for a Ritz value to count exactly; 5e-2 biases the estimate by five standard errors
SEPARATION = 0.95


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
        coefficients = self._project(w) + self._project(w)
        block = cholesky_q(with_noise(w, scale, rng))
        self._project(block)
        block = cholesky_q(block)
        return {"basis": block, "coefficients": np.vstack([coefficients, gram(block, w)])}

    def _basis(self) -> Iterator[np.ndarray]:
        yield from self._kept
        for index in range(len(self._kept), len(self._columns)):
            record = self._checkpoint.load(self._name(index))
            if record is None:
                raise ConcapError(f"checkpoint {self._name(index)} disappeared; resume to compute it again")
            yield record["basis"]

    def _project(self, w: np.ndarray) -> np.ndarray:
        """Take out of `w`, in place, its part in the basis, and return that part's coefficients."""
        part = np.empty_like(w)
        if len(self._deflation.values):
            w -= np.matmul(self._deflation.vectors, self._deflation.vectors.T @ w, out=part)
        coefficients = np.zeros((len(self._columns), WIDTH, WIDTH))
        for index, block in enumerate(self._basis()):
            coefficients[index] = small = block.T @ w
            w -= np.matmul(block, small, out=part)
        return coefficients.reshape(-1, WIDTH)

    def read(self) -> Reading:
        size = self.depth * WIDTH
        t = np.zeros((size + WIDTH, size + WIDTH))
        for index, column in enumerate(self._columns[1:], 1):
            t[: index * WIDTH, (index - 1) * WIDTH : index * WIDTH] = column[:-WIDTH]
        coupling = self._columns[-1][-WIDTH:]
        theta, y = np.linalg.eigh(t[:size, :size], UPLO="U")
        theta, y = theta[::-1], y[:, ::-1]
        g = coupling @ y[-WIDTH:]  # rho u - theta u, for each Ritz vector u, in the next block's terms
        residuals = np.linalg.norm(g, axis=0)
        weights = self._weights(y)
        refuse_if_indefinite(theta, weights.mean(axis=1))

        # Gauss-Radau: one more block, chosen so that WIDTH nodes fall on 0.
        usable = np.abs(theta) >= 1e-14
        t[size - WIDTH : size, size:] = coupling.T
        t[size:, size:] = (g[:, usable] / theta[usable]) @ g[:, usable].T
        radau_nodes, radau_y = np.linalg.eigh(t, UPLO="U")
        gap = np.mean(entropy_terms(theta) @ weights - entropy_terms(radau_nodes) @ self._weights(radau_y))

        head = _count_converged(theta, residuals)
        known = np.concatenate([self._deflation.values, theta[:head]])
        rule = Quadrature(self._operator.size, known, theta[head:].copy(), weights[head:])
        return Reading(rule, residuals[:head], rule.samples(entropy_terms), float(gap))

    def _weights(self, eigenvectors: np.ndarray) -> np.ndarray:
        return (eigenvectors[:WIDTH].T @ self._columns[0]) ** 2


def _count_converged(theta: np.ndarray, residuals: np.ndarray) -> int:
    """How many of the descending Ritz values are eigenvalues, with none missing between them.

    A block sees at most WIDTH copies of an eigenvalue. A value that fills the block may have more.
    """
    below = np.concatenate([theta[WIDTH - 1 :], np.full(WIDTH - 1, np.inf)])
    return int(np.argmin((residuals < RESIDUAL * theta) & (below < SEPARATION * theta)))
