"""Stage 0: the user's inputs are copied into the run, after which no task needs them or their loader.

Each class says what its stage stores. The values come from the input's `Source`, in `inputs/`.
"""

import math

import numpy as np

from concap_scale.kernels import Costs
from concap_scale.stages.costs import MB, Forecast, Need
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage import PointStage, Stage, TiledStage
from concap_scale.stages.stage1_labels import Labels, packed_label_bytes
from concap_scale.stages.stage1_tangents import Concepts, batch_bytes, point_chunk_bytes
from concap_scale.stages.stage2_kernels import kernel_work
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.layout import Region

READ_BYTES = 60 * MB  # A reader has buffers of its own.
SAMPLE_BYTES = 200 * MB  # The default bandwidth is found from a sample of the rows and their distances.


class Copy(Stage):
    is_copied = True


class Indices(Copy):
    """Each point's row in the user's data, its file, and which points the concepts are judged on."""

    name = "indices"

    def arrays(self) -> dict[str, ArraySpec]:
        n, m, width = self.problem.n_concepts, self.problem.n_points, self.problem.file_name_bytes
        arrays = {"indices": ArraySpec((n,), "int64", (n,))}
        if not self.problem.has_eval_data:
            arrays["eval_indices"] = ArraySpec((m,), "int64", (m,))
        if width:
            arrays["file_names"] = ArraySpec((n, width), "uint8", (n,), compressed=True)
        return arrays

    def need(self, costs: Costs) -> Need:
        n = self.problem.n_concepts
        return Need(48 * n, disk=8 * (n + self.problem.n_points) + n * self.problem.file_name_bytes // 2)


class InputPoints(Copy, PointStage):
    """The points after preprocessing, or in their own 8 bits, with the model's other inputs."""

    name = "points"

    def arrays(self) -> dict[str, ArraySpec]:
        problem, chunk = self.problem, (self.blocks.points,)
        scaling, shape = problem.eval_scaling if self.prefix else problem.scaling, (self.n_rows, *problem.sample_shape)
        if scaling:
            arrays = {f"{self.name}_8bit": ArraySpec(shape, scaling.dtype, chunk, scaling=scaling)}
        else:
            arrays = {self.name: ArraySpec(shape, "float32", chunk)}
        for number, entry in enumerate(problem.named):
            arrays[f"{self.prefix}input{number}"] = ArraySpec((self.n_rows, *entry.sample_shape), entry.dtype, chunk)
        return arrays

    def need(self, costs: Costs) -> Need:
        disk = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in self.arrays().values())
        return Need(2 * point_chunk_bytes(self.problem, self.blocks), READ_BYTES, disk=disk)


class EvalPoints(InputPoints):
    """The same for separate evaluation data, with each point's row in it."""

    name = "eval_points"

    def arrays(self) -> dict[str, ArraySpec]:
        return super().arrays() | {"eval_rows": ArraySpec((self.n_rows,), "int64", (self.blocks.points,))}


class Targets(Copy):
    name = "targets"

    def arrays(self) -> dict[str, ArraySpec]:
        return {"targets": ArraySpec((self.n_rows,), "int64", (self.n_rows,))}

    def need(self, costs: Costs) -> Need:
        return Need(24 * self.n_rows, disk=8 * self.n_rows)


class GivenConcepts(Copy, Concepts):
    """Tangents that another framework has computed."""

    def need(self, costs: Costs) -> Need:
        per_task = 4 * batch_bytes(self.problem, self.blocks) + point_chunk_bytes(self.problem, self.blocks)
        return Need(per_task, READ_BYTES, disk=super().need(costs).disk)


class GivenLabels(Copy, Labels):
    def need(self, costs: Costs) -> Need:
        return Need(self.band_bytes + 4 * MB, READ_BYTES, disk=packed_label_bytes(self.problem))

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        return forecast.codec_seconds


class GivenMatrix(Copy, TiledStage):
    """The user's own matrix. It arrives by rows, so a block is a row of tiles from the diagonal on."""

    name = "matrix"

    def arrays(self) -> dict[str, ArraySpec]:
        return {"matrix": self.square(self.problem.matrix_dtype or "float64")}

    def region(self, block: int) -> Region:
        return self.rows(block), slice(self.rows(block).start, None)

    def need(self, costs: Costs) -> Need:
        dtype, tile = self.arrays()["matrix"].dtype, min(self.n_rows, self.block_rows)
        return Need(
            tile * (self.n_rows + 2 * tile) * np.dtype(dtype).itemsize, READ_BYTES, disk=self.stored_bytes(dtype)
        )


class GivenEmbeddings(Copy):
    name = "embeddings"

    @property
    def block_rows(self) -> int:
        return self.blocks.tile

    def arrays(self) -> dict[str, ArraySpec]:
        shape = self.n_rows, self.problem.n_features
        return {"embeddings": ArraySpec(shape, self.problem.matrix_dtype or "float64", (self.block_rows,))}

    def need(self, costs: Costs) -> Need:
        work = kernel_work(self.problem, self.blocks)
        return Need(work.task_bytes, READ_BYTES + SAMPLE_BYTES, disk=work.stored_bytes)
