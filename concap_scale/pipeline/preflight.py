"""Before any work goes to other processes: can each of them do it?"""

from typing import TYPE_CHECKING

from concap_scale.cluster import Pool
from concap_scale.concepts import ModelJob
from concap_scale.errors import ConcapError, InputError
from concap_scale.pipeline.events import OnProgress, Progress
from concap_scale.pipeline.plan import Plan
from concap_scale.store import RunStore
from concap_scale.store.files import partial_name

if TYPE_CHECKING:
    from concap_scale.models import Model


class CheckWorker(ModelJob):
    """Starting the job starts the backend, which on a GPU tests its kernels."""

    def __call__(self, token: str) -> tuple[str, str | None]:
        """The worker's kernel route, and what is wrong with it."""
        try:
            (self.store.staging / token).open("r+b").close()
        except OSError as error:
            return (
                "",
                f"cannot write to the run at {self.store.path} ({error.strerror}). Put it on a shared file system",
            )
        try:
            if self.model is not None:
                self.network()
        except Exception as error:
            return "", f"cannot load the model ({error}). Make its file and its imports available on every node"
        return self.backend.describe(), None


def check_workers(pool: Pool, store: RunStore, model: "Model | None", plan: Plan, on_progress: OnProgress) -> None:
    if not plan.topology.processes:
        return
    token = partial_name(store.staging)  # a new file, so that a copy of the run at the same path does not pass
    token.touch()
    try:
        with pool.install(CheckWorker(store, model, plan.stages["spectrum"].allowance)) as job:
            reports = job.on_each_worker(token.name)
    except (ImportError, AttributeError) as error:  # raised by unpickling
        raise InputError(f"A worker cannot load the model ({error}). Install what it imports on every node.") from None
    finally:
        token.unlink()
    for address, (_, fault) in reports.items():
        if fault is not None:
            raise (InputError if pool.resources.external else ConcapError)(f"Worker {address} {fault}.")
    routes = "; ".join(sorted({route for route, _ in reports.values()}))
    on_progress(Progress("workers", len(reports), len(reports), routes))
