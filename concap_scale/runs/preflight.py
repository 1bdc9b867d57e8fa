"""Checks that every worker process can do a run's work, before any is sent to it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from concap_scale.cluster.pool import Pool
from concap_scale.errors import ConcapError, InputError
from concap_scale.files import partial_name
from concap_scale.kernels.device_backend import DeviceBackend
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress, Progress
from concap_scale.remarks import note, warn
from concap_scale.stages.costs import is_light_model
from concap_scale.stages.stage1_tangents import ModelJob
from concap_scale.store.metadata import Damaged
from concap_scale.store.run import RunStore
from concap_scale.tables import human_bytes

if TYPE_CHECKING:
    from concap_scale.models import Model


class NeedsCpu(InputError):
    """The model runs on a worker's CPU, and not on its GPU."""


class TorchLacksGpu(NeedsCpu):
    """A worker's PyTorch cannot use its GPU, and the model is light enough for the CPU."""


class CheckWorker(ModelJob):
    """Starts a worker's backend, which on a GPU tests its kernels, and takes one gradient of the model."""

    def __call__(self, _: object) -> tuple[str, bool]:
        """Return the worker's kernels in words, and whether it had to step down to them."""
        if self.model is not None:
            self._check_model()
        return self.backend.describe(), bool(getattr(self.backend, "steps_down", None))

    def _check_model(self) -> None:
        import torch

        assert self.model is not None
        if self.model_device == "cuda" and not torch.cuda.is_available():
            cause = f"PyTorch {torch.__version__} cannot use the GPU"
            if is_light_model(self.store.manifest.problem):
                raise TorchLacksGpu(cause)
            raise InputError(f"{cause}. Run `concap doctor` there, or use --device cpu.")
        rows = self.store.model_rows(slice(0, 2))
        try:
            # A device may have a layer's forward pass and not its backward pass.
            self.network().tangents(rows, outputs=slice(1))
        except (Damaged, MemoryError):
            raise
        except torch.OutOfMemoryError as error:
            raise InputError(self._too_large()) from error
        except Exception as error:  # the model is the user's code, and may raise anything
            if self.model_device == "cpu":
                raise _cannot_run(error) from None
            on_the_gpu = error.__cause__ or error
        else:
            return
        self.model = replace(self.model, needs_cpu=True)
        self._networks.clear()
        self._check_model()
        raise NeedsCpu(f"{type(on_the_gpu).__name__}: {str(on_the_gpu).splitlines()[0].rstrip('.')}")

    def _too_large(self) -> str:
        assert isinstance(self.backend, DeviceBackend)
        return (
            f"The model needs {human_bytes(self.store.manifest.problem.parameter_bytes)} on the GPU, and "
            f"{human_bytes(self.backend.free_bytes())} is free there. Free its memory, or use --device cpu."
        )


def _cannot_run(error: Exception) -> InputError:
    reason = error if isinstance(error, ConcapError) else f"{type(error).__name__}: {error}"
    return InputError(
        f"Cannot load the model and take its gradient ({str(reason).rstrip('.')}). Make its file, its imports and "
        "the driver's version of PyTorch available on every node."
    )


def check_workers(
    pool: Pool, store: RunStore, model: "Model | None", plan: Plan, on_progress: OnProgress
) -> "Model | None":
    """Refuse workers that cannot do the work, and return the model in the form that the workers can run."""
    if not plan.topology.processes:
        return model

    def ask_workers() -> dict[str, tuple[str, bool] | Exception]:
        with pool.install(CheckWorker(store, model, plan.stages["spectrum"].allowance), store.staging) as job:
            return job.on_each_worker(None)

    if model is not None and not pool.in_this_process:
        model = model.sent_through(partial_name(store.staging))
    reports = ask_workers()
    refusal = next((report for report in reports.values() if isinstance(report, NeedsCpu)), None)
    if model is not None and refusal is not None:
        if pool.resources.wanted_device == "cuda" and not isinstance(refusal, TorchLacksGpu):
            raise InputError(f"The model runs on the CPU, but not on the GPU ({refusal}). Use --device cpu.")
        message = f"The model runs on the CPU, since it fails on the GPU ({refusal})."
        note(message)
        warn(message)
        model = replace(model, needs_cpu=True)
        reports = ask_workers()
    passed = {}
    for worker, report in reports.items():
        if isinstance(report, Exception):
            reason = report if isinstance(report, ConcapError) else f"Failed with {type(report).__name__}: {report}"
            where = "" if pool.in_this_process else f"Worker {worker}: "
            raise (InputError if isinstance(report, InputError) else ConcapError)(f"{where}{reason}")
        passed[worker] = report
    for kernels in sorted({kernels for kernels, stepped_down in passed.values() if stepped_down}):
        # A worker's own warning goes to its log, which may be on another node.
        workers = ", ".join(worker for worker, report in reports.items() if report == (kernels, True))
        warn(f"Part of the self-test failed on worker {workers}: {kernels}. Counts stay exact; see `concap doctor`.")
    descriptions = "; ".join(sorted({kernels for kernels, _ in passed.values()}))
    on_progress(Progress("workers", len(reports), len(reports), descriptions))
    return model
