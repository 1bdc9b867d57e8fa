"""Before any work goes to other processes: can each of them do it?"""

import warnings
from typing import TYPE_CHECKING

from concap_scale.atomic import partial_name
from concap_scale.cluster import Pool
from concap_scale.concepts import ModelJob
from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress, Progress
from concap_scale.store import Damaged, RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model


class CheckWorker(ModelJob):
    """Starting the job starts the backend, which on a GPU tests its kernels."""

    def __call__(self, token: str) -> tuple[str, bool]:
        """The worker's kernel route, and whether every kernel passed."""
        try:
            (self.store.staging / token).open("r+b").close()
        except OSError as error:
            raise InputError(
                f"Cannot write to the run at {self.store.path} ({error.strerror}). "
                "Put it on a file system that every node has at the same path."
            ) from None
        if self.model is not None:
            self._check_model()
        return self.backend.describe(), all(check.passed for check in getattr(self.backend, "checks", []))

    def _check_model(self) -> None:
        import torch

        if self.allowance.device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                f"PyTorch {torch.__version__} cannot use the GPU. Run `concap doctor` there, or use --device cpu."
            )
        try:
            self.network()
        except Damaged:
            raise
        except Exception as error:
            raise InputError(
                f"Cannot load the model ({str(error).rstrip('.')}). Make its file and its imports available on "
                "every node."
            ) from None


def check_workers(pool: Pool, store: RunStore, model: "Model | None", plan: Plan, on_progress: OnProgress) -> None:
    if not plan.topology.processes:
        return
    token = partial_name(store.staging)  # a new file, so that a copy of the run at the same path does not pass
    token.touch()
    try:
        with pool.install(CheckWorker(store, model, plan.stages["spectrum"].allowance)) as job:
            reports = job.on_each_worker(token.name)
    finally:
        token.unlink(missing_ok=True)
    for worker, report in reports.items():
        if isinstance(report, Exception):
            reason = report if isinstance(report, ConcapError) else f"Failed with {type(report).__name__}: {report}"
            raise (InputError if isinstance(report, InputError) else ConcapError)(f"Worker {worker}: {reason}")
    for route in sorted({route for route, passed in reports.values() if not passed}):
        # A worker's own warning goes to its log, which may be on another node.
        workers = ", ".join(worker for worker, report in reports.items() if report == (route, False))
        warnings.warn(
            f"Part of the self-test failed on worker {workers}: {route}. Counts stay exact; see `concap doctor`.",
            ConcapWarning,
            stacklevel=2,
        )
    routes = "; ".join(sorted({route for route, _ in reports.values()}))
    on_progress(Progress("workers", len(reports), len(reports), routes))
