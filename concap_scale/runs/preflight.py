"""The check that every worker process can do a run's work, before any is sent to it."""

import warnings
from typing import TYPE_CHECKING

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

    def __call__(self, _: object) -> tuple[str, bool]:
        """The worker's kernel route, and whether it had to step down to that one."""
        if self.model is not None:
            self._check_model()
        return self.backend.describe(), bool(getattr(self.backend, "steps_down", None))

    def _check_model(self) -> None:
        import torch

        if self.allowance.device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                f"PyTorch {torch.__version__} cannot use the GPU. Run `concap doctor` there, or use --device cpu."
            )
        try:
            network = self.network()
        except Damaged:
            raise
        except Exception as error:
            raise InputError(
                f"Cannot load the model ({str(error).rstrip('.')}). Make its file and its imports available on "
                "every node."
            ) from None
        try:  # a device may have a layer's forward pass and not its backward pass
            network.tangents(self.store.model_rows(slice(0, 2)))
        except ConcapError:
            raise
        except Exception as error:
            raise InputError(
                f"The model runs, but its gradient does not ({type(error).__name__}: {str(error).rstrip('.')}). "
                "Install the driver's version of PyTorch there, or use --device cpu."
            ) from None


def check_workers(pool: Pool, store: RunStore, model: "Model | None", plan: Plan, on_progress: OnProgress) -> None:
    if not plan.topology.processes:
        return
    with pool.install(CheckWorker(store, model, plan.stages["spectrum"].allowance), store.staging) as job:
        reports = job.on_each_worker(None)
    for worker, report in reports.items():
        if isinstance(report, Exception):
            reason = report if isinstance(report, ConcapError) else f"Failed with {type(report).__name__}: {report}"
            raise (InputError if isinstance(report, InputError) else ConcapError)(f"Worker {worker}: {reason}")
    for route in sorted({route for route, stepped_down in reports.values() if stepped_down}):
        # A worker's own warning goes to its log, which may be on another node.
        workers = ", ".join(worker for worker, report in reports.items() if report == (route, True))
        warnings.warn(
            f"Part of the self-test failed on worker {workers}: {route}. Counts stay exact; see `concap doctor`.",
            ConcapWarning,
            stacklevel=2,
        )
    routes = "; ".join(sorted({route for route, _ in reports.values()}))
    on_progress(Progress("workers", len(reports), len(reports), routes))
