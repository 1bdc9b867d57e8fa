"""Training one network into a folder, from which an interrupted training continues to the same weights."""

import io
import json
import math
import pickle
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from concap_scale.errors import ConcapError
from concap_scale.experiments.datasets import Examples, Splits
from concap_scale.experiments.networks import build
from concap_scale.experiments.settings import Training, Trial
from concap_scale.files import write_file
from concap_scale.progress import OnProgress, Progress, ignore

CHECKPOINT_SECONDS = 60.0
CHECKPOINT, RECORD, KEPT = "checkpoint.pt", "trained.json", "kept"
EVALUATION_BATCH = 256
ADAM_EPSILON = 1e-7  # The paper used TensorFlow's.


@dataclass(frozen=True)
class Snapshot:
    """A set of weights saved in `<name>.safetensors`. The errors are fractions, measured in eval mode."""

    name: str
    epoch: int
    attempt: int
    parameters: int
    train_error: float
    test_error: float

    def weights(self, folder: Path) -> Path:
        return folder / f"{self.name}.safetensors"


def _derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _compute_loss(logits: Tensor, classes: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], classes.float())
    return nn.functional.cross_entropy(logits, classes)


def learning_rate(settings: Training, epochs_done: int) -> float:
    return float(settings.learning_rate * settings.decay ** (epochs_done // settings.decay_every))


class Learner:
    """A network and its optimiser, from one draw of initial weights."""

    def __init__(self, trial: Trial, splits: Splits, device: str, attempt: int = 0) -> None:
        self._trial, self._device, self._attempt = trial, device, attempt
        self.network = build(trial.network, splits.shape, splits.n_outputs, _derive_seed(trial.seed, attempt))
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        weights, rate, penalty = self.network.parameters(), trial.training.learning_rate, trial.training.weight_decay
        self.optimiser = (
            torch.optim.Adam(weights, rate, eps=ADAM_EPSILON, weight_decay=penalty, fused=True)
            if trial.training.optimiser == "adam"
            else torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=penalty)
        )

    def _move_to_device(self, batch: Examples) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(batch.points).to(self._device), torch.from_numpy(batch.classes).to(self._device)

    def step(self, batch: Examples) -> Tensor:
        """Update the weights once, and return the loss before the update."""
        points, classes = self._move_to_device(batch)
        self.optimiser.zero_grad()
        loss = _compute_loss(self.network(points), classes)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def epoch(self, examples: Examples, epochs_done: int) -> float:
        """Make one shuffled pass over the examples, and return its mean loss."""
        size = self._trial.training.batch
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate(self._trial.training, epochs_done)
        order = np.random.default_rng([self._trial.seed, self._attempt, epochs_done + 1]).permutation(len(examples))
        # A last batch of one joins the one before it: BatchNorm cannot train on a single point.
        end = len(order) - 1 if size > 1 else len(order)
        batches = np.split(order, range(size, end, size))
        self.network.train()
        return float(torch.stack([self.step(examples[rows]) for rows in batches]).mean())

    def _judge_batches(self, examples: Examples) -> Iterator[tuple[int, float]]:
        """Yield the number of mistakes and the summed loss of each batch."""
        self.network.eval()
        for start in range(0, len(examples), EVALUATION_BATCH):
            points, classes = self._move_to_device(examples[start : start + EVALUATION_BATCH])
            with torch.no_grad():
                logits = self.network(points)
            predicted = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
            yield int((predicted != classes).sum()), float(_compute_loss(logits, classes)) * len(classes)

    def error(self, examples: Examples) -> float:
        return sum(mistakes for mistakes, _ in self._judge_batches(examples)) / len(examples)

    def loss_if_faultless(self, examples: Examples) -> float:
        """Return the mean loss, or infinity at the first mistake, so that most epochs judge one batch only."""
        total = 0.0
        for mistakes, loss in self._judge_batches(examples):
            if mistakes:
                return math.inf
            total += loss
        return total / len(examples)

    def weights(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in state.items()
        }


@dataclass
class _State:
    """What a resumed training needs, apart from the learner's weights and momenta."""

    attempt: int = 0
    epoch: int = 0
    best_score: float = math.inf  # This is the validation error, or the loss at zero training error.
    best_epoch: int = 0
    best_weights: dict[str, Tensor] | None = None
    snapshots: tuple[dict, ...] = ()


class _Course:
    """One network's training through all its attempts, with the checkpoints that let it continue."""

    def __init__(self, trial: Trial, splits: Splits, folder: Path, device: str, progress: OnProgress) -> None:
        self._trial, self._splits, self._folder, self._device, self._progress = trial, splits, folder, device, progress
        saved = self._read_checkpoint()
        self._state = _State(**saved.get("state", {}))
        self._learner = Learner(trial, splits, device, self._state.attempt)
        if saved:
            self._learner.network.load_state_dict(saved["network"])
            self._learner.optimiser.load_state_dict(saved["optimiser"])
        self._saved_at = time.monotonic()

    def _read_checkpoint(self) -> dict:
        path = self._folder / CHECKPOINT
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True)) if path.exists() else {}
        except (RuntimeError, ValueError, EOFError, LookupError, OSError, pickle.UnpicklingError) as error:
            raise ConcapError(f"{path} is damaged. Delete it to train this network from the start.") from error

    def _write_checkpoint(self) -> None:
        learner, buffer = self._learner, io.BytesIO()
        parts = {"network": learner.network.state_dict(), "optimiser": learner.optimiser.state_dict()}
        torch.save(parts | {"state": vars(self._state)}, buffer)
        write_file(self._folder / CHECKPOINT, buffer.getbuffer(), durable=True)
        self._saved_at = time.monotonic()

    def _save_snapshot(self, name: str, epoch: int) -> None:
        learner, splits = self._learner, self._splits
        size = sum(weight.numel() for weight in learner.network.parameters())
        made = Snapshot(name, epoch, self._state.attempt, size, learner.error(splits.train), learner.error(splits.test))
        write_file(made.weights(self._folder), safetensors.torch.save(learner.weights()), durable=True)
        self._state.snapshots += (asdict(made),)

    def _make_attempt(self) -> bool:
        """Train until the epochs run out or the goal is met. Return False if the loss stops being finite."""
        settings, state, learner, splits = self._trial.training, self._state, self._learner, self._splits
        goal = (settings.loss_under or math.inf) if settings.keep == "zero-error" else -math.inf
        if state.epoch == 0 and 0 in settings.snapshots:
            self._save_snapshot("epoch-0", 0)
        while state.epoch < settings.epochs and not state.best_score < goal:
            loss = learner.epoch(splits.train, state.epoch)
            state.epoch += 1
            if not math.isfinite(loss):
                return False
            if settings.keep != "last":
                fitting = settings.keep == "zero-error"
                score = learner.loss_if_faultless(splits.train) if fitting else learner.error(splits.validation)
                if score < state.best_score:
                    state.best_score, state.best_epoch, state.best_weights = score, state.epoch, learner.weights()
            if state.epoch in settings.snapshots:
                self._save_snapshot(f"epoch-{state.epoch}", state.epoch)
            if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
                self._write_checkpoint()
            self._progress(Progress("epochs", state.epoch, settings.epochs, f"loss {loss:.3g}"))
        return True

    def complete(self) -> None:
        settings = self._trial.training
        finite = self._make_attempt()
        while self._state.best_weights is None and self._state.attempt + 1 < settings.attempts:
            self._state = _State(self._state.attempt + 1)
            self._learner = Learner(self._trial, self._splits, self._device, self._state.attempt)
            finite = self._make_attempt()
        state = self._state
        if state.best_weights is not None:
            self._learner.network.load_state_dict(state.best_weights)
        elif not finite:
            raise ConcapError(
                f"Training diverged in epoch {state.epoch} ({self._trial.label}): the loss is not finite. "
                "Lower training.learning_rate or data.amplitude."
            )
        if not settings.snapshots:
            self._save_snapshot(KEPT, state.best_epoch or state.epoch)
        write_file(self._folder / RECORD, json.dumps(state.snapshots, indent=1).encode(), durable=True)
        (self._folder / CHECKPOINT).unlink(missing_ok=True)


def train(trial: Trial, splits: Splits, folder: Path, device: str, progress: OnProgress = ignore) -> list[Snapshot]:
    """Train unless `folder` is finished, and list the weights to measure: the snapshots, or else those kept."""
    if not (folder / RECORD).exists():
        try:
            _Course(trial, splits, folder, device, progress).complete()
        except torch.OutOfMemoryError:
            raise ConcapError(f"The GPU ran out of memory in training ({trial.label}). Lower training.batch.") from None
    return [Snapshot(**entry) for entry in json.loads((folder / RECORD).read_bytes())]
