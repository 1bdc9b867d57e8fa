"""Block Lanczos with full reorthogonalisation, and what its basis says of the spectrum.

`Krylov` builds the basis, with one product and one checkpoint in each step. `Ritz` reads from it the eigenvalues that
have converged, a Gauss rule for the rest, and how far off that rule can be.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.interface import Checkpoint, Operator, step_name
from concap_scale.spectrum.quadrature import Quadrature, entropy_terms, refuse_if_indefinite
from concap_scale.spectrum.tall import add_product, cholesky_q, column_norms, gram, project_out, times, with_noise

WIDTH = 64  # columns in a pass, and probes in a batch
NARROW = 32  # probes in a batch where depth matters more than noise; the kernels gain nothing from fewer columns
HEALTHY = 1 / 16  # a product that keeps this much in every direction is far from breakdown, and needs only one QR
BLOCKS_AT_ONCE = 4  # of the basis in one projection, and so in memory even without a cache
RESIDUAL = 1e-3  # relative, for a Ritz value to count exactly; 5e-2 biases the estimate by five standard errors
SEPARATION = 0.95
GAP_LOG_STEP = 1.0  # of the trapezoidal rule for the gap, which is then right to 1 part in 1,000


@dataclass(frozen=True, eq=False)
class Reading:
    """What one batch of probes says at one depth."""

    rule: Quadrature
    residuals: np.ndarray  # of the Ritz values that count exactly
    samples: np.ndarray  # Gauss estimates of the entropy in bits, one per probe
    gaps: np.ndarray  # Gauss minus Gauss-Radau, one per probe: the truth lies between the two rules


@dataclass(frozen=True, eq=False)
class Ritz:
    """The eigenpairs of `T = Q^T rho Q`, for a basis Q of k columns that grew from b probes."""

    values: np.ndarray  # (k,) descending
    vectors: np.ndarray  # (k, k), in the terms of Q
    probes: np.ndarray  # (k, b): each probe's part along each Ritz vector
    misfits: np.ndarray  # (b, k): `rho u - theta u` for each Ritz vector u, in the terms of the next block
    head: int  # how many of the first values count exactly

    @classmethod
    def of(cls, columns: Sequence[np.ndarray]) -> "Ritz":
        """Diagonalise T, given the steps' coefficients: R of the probes, then T's block columns, each above its R."""
        width = columns[0].shape[1]
        t = np.zeros((width * (len(columns) - 1),) * 2)
        for index, column in enumerate(columns[1:], 1):
            t[: index * width, (index - 1) * width : index * width] = column[:-width]
        values, vectors = np.linalg.eigh(t.T, UPLO="L")
        values, vectors = values[::-1], np.ascontiguousarray(vectors[:, ::-1])
        misfits = columns[-1][-width:] @ vectors[-width:]
        head = _count_converged(values, np.linalg.norm(misfits, axis=0), width)
        return cls(values, vectors, vectors[:width].T @ columns[0], misfits, head)

    def read(self, size: int, deflated: np.ndarray) -> Reading:
        """Estimate the entropy of a matrix with `size` rows, whose eigenvalues `deflated` the probes avoided."""
        head, weights = self.head, self.probes**2
        refuse_if_indefinite(self.values, weights.mean(axis=1))
        rule = Quadrature(size, np.concatenate([deflated, self.values[:head]]), self.values[head:], weights[head:])
        # A probe's gap goes with the part of the tail's trace that it caught, and the true trace is known.
        gaps, caught = self.gaps(), np.abs(rule.nodes) @ rule.weights
        gaps -= gaps.mean() / max(caught.mean(), 1e-30) * (rule.nodes @ rule.weights - (1 - rule.known.sum()))
        return Reading(rule, np.linalg.norm(self.misfits[:, :head], axis=0), rule.samples(entropy_terms), gaps)

    def gaps(self) -> np.ndarray:
        """Return each probe's Gauss entropy less that of the Gauss-Radau rule with b nodes at 0, in bits.

        `-x ln x` is the integral over s > 0 of `x / (x + s) - x / (1 + s)`, and the two rules' resolvents differ by
        a Schur complement. With the misfits G and `X = G diag(1 / (theta + s)) probes`, the gap is the integral of
        `X^T (I + G diag(1 / (theta (theta + s))) G^T)^-1 X`, which needs no second eigenproblem.
        """
        g = self.misfits
        # Rounding leaves null eigenvalues on either side of 0, where they are as good as nodes of the Radau rule.
        theta = np.maximum(np.abs(self.values), 1e-5 * np.linalg.norm(g, axis=0) + 1e-30)

        def integrand(s: float) -> np.ndarray:
            scaled = g / (theta + s)
            x = scaled @ self.probes
            return s * np.einsum("ij,ij->j", x, np.linalg.solve(np.eye(len(g)) + (scaled / theta) @ g.T, x))

        # Far below the lowest node the integrand grows as s, so the terms there sum as a geometric series.
        s = max(theta.min(), 1e-13) * np.exp(-4.0)
        last = integrand(s)
        total = last / (1 - np.exp(-GAP_LOG_STEP))
        while last.sum() > 1e-4 * total.sum():
            s *= np.exp(GAP_LOG_STEP)
            last = integrand(s)
            total += last
        return total * GAP_LOG_STEP / np.log(2)


def _count_converged(theta: np.ndarray, residuals: np.ndarray, width: int) -> int:
    """Return how many of the descending Ritz values are eigenvalues, with none missing between them.

    A block sees at most `width` copies of an eigenvalue, so a value that fills the block may have more.
    """
    below = np.concatenate([theta[width - 1 :], np.full(width - 1, np.inf)])
    return int(np.argmin((residuals < RESIDUAL * theta) & (below < SEPARATION * theta)))


@dataclass(frozen=True, eq=False)
class Deflation:
    """Eigenpairs that are known already, and that the probes stay clear of."""

    values: np.ndarray
    vectors: np.ndarray
    name: str = ""  # keeps apart the checkpoints of different deflations


class Krylov:
    """The Krylov space of one batch of probes. Steps that the checkpoint holds are read, not computed.

    An operator that has `prefetch` is told of each product as early as possible, up to pass `prefetch_until`.
    """

    def __init__(
        self,
        operator: Operator,
        checkpoint: Checkpoint,
        *,
        seed: int,
        batch: int,
        width: int,
        cache_bytes: int,
        deflation: Deflation | None = None,
        prefetch_until: int = 0,
    ) -> None:
        self._operator, self._checkpoint, self._seed, self._batch = operator, checkpoint, seed, batch
        self._width, self._cache_bytes, self._prefetch_until = width, cache_bytes, prefetch_until
        self._deflation = deflation or Deflation(np.empty(0), np.empty((operator.size, 0), np.float32))
        self._kept: list[np.ndarray] = []  # the first blocks of the basis; the others are read when needed
        self._columns: list[np.ndarray] = []  # R of the probes, then T's block columns, each above its R
        self._step()

    def take_pass(self) -> None:
        for _ in range(WIDTH // self._width):
            self._step()

    def _step(self) -> None:
        index = len(self._columns)
        record = self._checkpoint.load(self._name(index))
        if record is None:
            record = self._compute(index)
            self._prefetch(record["basis"], index + 1)
            self._checkpoint.save(self._name(index), record)
        self._newest = record["basis"]
        self._columns.append(record["coefficients"])
        if (index + 1) * self._newest.nbytes <= self._cache_bytes:
            self._kept.append(self._newest)

    def _prefetch(self, block: np.ndarray, index: int) -> None:
        prefetch = getattr(self._operator, "prefetch", None)
        wanted = index * self._width <= self._prefetch_until * WIDTH
        if prefetch and wanted and self._checkpoint.load(self._name(index)) is None:
            prefetch(block)

    def _name(self, index: int) -> str:
        return step_name(self._deflation.name, self._batch, index, narrow=self._width == NARROW)

    def _compute(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self._seed, self._batch, index])
        if index == 0:
            w = 2 * rng.integers(0, 2, (self._operator.size, self._width), np.int8).astype(np.float32) - 1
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

    def block(self, index: int) -> np.ndarray:
        if index < len(self._kept):
            return self._kept[index]
        if index == len(self._columns) - 1:
            return self._newest
        record = self._checkpoint.load(self._name(index))
        if record is None:
            raise ConcapError(f"checkpoint {self._name(index)} disappeared; resume to compute it again")
        return record["basis"]

    def _project(self, w: np.ndarray, first: int = 0) -> np.ndarray:
        """Take out of `w`, in place, its part in the basis from block `first` on, and return its coefficients."""
        if len(self._deflation.values):
            project_out(w, [self._deflation.vectors])
        coefficients = np.zeros((len(self._columns), self._width, self._width))
        for start in range(first, len(coefficients), BLOCKS_AT_ONCE):
            group = range(start, min(start + BLOCKS_AT_ONCE, len(coefficients)))
            coefficients[group] = project_out(w, [self.block(index) for index in group])
        return coefficients.reshape(-1, self._width)

    def ritz(self) -> Ritz:
        return Ritz.of(self._columns)

    def read(self) -> Reading:
        return self.ritz().read(self._operator.size, self._deflation.values)

    def combine(self, mixing: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `Q @ mixing` and `Q[rows]` for the basis Q of `ritz`, with one block of it in memory at a time."""
        product, picked = np.zeros((self._operator.size, mixing.shape[1]), np.float32), []
        for index, part in enumerate(np.split(mixing.astype(np.float32), len(self._columns) - 1)):
            block = self.block(index)
            add_product(product, block, part)
            picked.append(block[rows])
        return product, np.hstack(picked)
