"""Block Lanczos with full reorthogonalisation: one step is one product and one checkpoint."""

from dataclasses import dataclass

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.protocols import Checkpoint, Operator
from concap_scale.spectrum.record_names import step_name
from concap_scale.spectrum.ritz import Reading, Ritz
from concap_scale.spectrum.tall import add_product, cholesky_q, column_norms, gram, project_out, times, with_noise

WIDTH = 64  # columns in a pass, and probes in a batch
NARROW = 32  # probes in a batch where depth matters more than noise; the kernels gain nothing from fewer columns
HEALTHY = 1 / 16  # a product that keeps this much in every direction is far from breakdown, and needs only one QR
BLOCKS_AT_ONCE = 4  # of the basis in one projection, and so in memory even without a cache


@dataclass(frozen=True, eq=False)
class Deflation:
    """Eigenpairs that are known already, and that the probes stay clear of."""

    values: np.ndarray
    vectors: np.ndarray
    name: str = ""  # keeps apart the checkpoints of different deflations


class Krylov:
    """The Krylov space of one batch of probes. Steps that the checkpoint holds are read, not computed.

    The products up to pass `prefetch_until` are announced as early as can be, to an operator that has `prefetch`.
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
        """`Q @ mixing` and `Q[rows]` for the basis Q of `ritz`, with one block of it in memory at a time."""
        product, picked = np.zeros((self._operator.size, mixing.shape[1]), np.float32), []
        for index, part in enumerate(np.split(mixing.astype(np.float32), len(self._columns) - 1)):
            block = self.block(index)
            add_product(product, block, part)
            picked.append(block[rows])
        return product, np.hstack(picked)
