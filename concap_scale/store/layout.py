"""Says how one stage's work is cut into blocks, and which part of its arrays each block writes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from concap_scale.store.arrays import ArraySpec
from concap_scale.store.manifest import Manifest, spans_of

Region = tuple[slice, ...]
EVAL = "eval_"  # This begins the names of the stages and arrays that hold separate evaluation data.


def blocks_over(regions: Iterable[slice], size: int) -> set[int]:
    """Return the blocks of `size` rows that hold some of these rows."""
    return {block for rows in regions for block in range(rows.start // size, math.ceil(rows.stop / size))}


class StageLayout(ABC):
    """What the store knows of a stage. A block is one task's work, and by default it is a stretch of rows.

    Attributes:
        name: The stage's name in `finished/`, in progress events and in `status`.
        reads: The earlier stages whose arrays it is computed from.
        is_copied: Whether it only copies the user's input. Such a block is restored bit for bit, so nothing that was
            computed from it has to be done again.
    """

    name: str
    reads: tuple[str, ...] = ()
    is_copied = False

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.problem, self.blocks = manifest, manifest.problem, manifest.blocks

    @abstractmethod
    def arrays(self) -> dict[str, ArraySpec]:
        """Return the shape, type and chunks of each array that the stage writes."""

    @property
    def n_rows(self) -> int:
        return self.problem.n_points if self.name.startswith(EVAL) else self.problem.n_concepts

    @property
    def block_rows(self) -> int:
        return self.n_rows

    @property
    def part_rows(self) -> int:
        """The rows of a block that are made, and held in memory, at a time."""
        return self.block_rows

    @property
    def n_blocks(self) -> int:
        return math.ceil(self.n_rows / self.block_rows)

    def rows(self, block: int) -> slice:
        return slice(block * self.block_rows, min((block + 1) * self.block_rows, self.n_rows))

    def region(self, block: int) -> Region:
        """Return the part of each array that a block writes."""
        return (self.rows(block),)

    def parts(self, block: int) -> list[slice]:
        return spans_of(self.rows(block), self.part_rows)

    def blocks_made_from(self, earlier: "StageLayout", blocks: set[int]) -> set[int]:
        """Return the blocks of this stage that read these blocks of an earlier one. By default that is all of them."""
        return set(range(self.n_blocks))

    def outdates_spectra(self, finished: set[int]) -> bool:
        """Say whether the run's spectra must go when blocks are written again, of which `finished` are marked so."""
        return False

    def shard(self, spec: ArraySpec) -> tuple[int, ...]:
        """Return the size of one file of an array. A block writes whole files, so no two tasks share one."""
        return (self.block_rows, *spec.shape[1 : len(spec.leading_chunks)])

    def count_shards(self, grid: list[int]) -> int:
        """Count the files of an array that has `grid` of them along each axis."""
        return math.prod(grid)

    def specs(self) -> dict[str, ArraySpec]:
        """Return the arrays as the run's format stores them, and last the markers of the finished blocks."""
        specs, has = self.arrays(), self.manifest.has
        for name, spec in specs.items():
            if has.sealed_shards or (has.sharded_labels and name == "labels"):
                specs[name] = replace(
                    spec, shard=self.shard(spec), seal=f"{self.manifest.seal}/{name}" if has.sealed_shards else ""
                )
        return specs | {f"finished/{self.name}": ArraySpec((self.n_blocks,), "bool", (1,))}

    def count_files(self) -> int:
        """Count the files and folders that the finished stage leaves, each of which takes an inode."""
        *written, markers = self.specs().values()
        total = 3 + markers.shape[0]
        for spec in written:
            grid = [math.ceil(length / size) for length, size in zip(spec.shape, spec.file_shape, strict=True)]
            total += 3 + self.count_shards(grid) + grid[0] * (len(grid) - 1)
        return total
