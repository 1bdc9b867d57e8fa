"""How well capacity ranks networks by their generalisation gap, beside a margin and a norm measure."""

import math
from dataclasses import asdict, astuple, dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from concap_scale.analysis.metrics import TAU_COLUMNS, RankCorrelation, kendall
from concap_scale.experiments.datasets import Examples
from concap_scale.experiments.settings import Trial
from concap_scale.experiments.training import EVALUATION_BATCH, Snapshot
from concap_scale.tables import Cell, Table

MARGIN_PERCENTILE = 10
OVERALL = "all networks"
# Each is turned so that theory expects it to rise with the gap.
MEASURES = {"bits": "capacity (bits)", "inverse_margin": "1 / margin", "log_norm": "log10 (norm / margin)"}


@dataclass(frozen=True)
class ZooNetwork:
    """One trained network. It has no margin or norm measure unless it fits its training set."""

    series: str
    settings: dict[str, float]
    seed: int
    epoch: int
    train_error: float
    gap: float
    bits: float
    inverse_margin: float | None
    log_norm: float | None


def margin(network: nn.Module, examples: Examples) -> float:
    """Return a low percentile of the lead that a point's own class has over the next, in logits."""
    with torch.no_grad():
        logits = torch.cat([network(batch) for batch in torch.from_numpy(examples.points).split(EVALUATION_BATCH)])
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    own = torch.from_numpy(examples.classes)[:, None]
    leads = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -math.inf).amax(1)
    return float(np.percentile(leads.numpy(), MARGIN_PERCENTILE))


def describe(trial: Trial, snapshot: Snapshot, bits: float, network: nn.Module, train: Examples) -> ZooNetwork:
    """Measure a network's margin, and the product of its layers' Frobenius norms over that margin."""
    inverse_margin = log_norm = None
    lead = 0.0 if snapshot.train_error else margin(network, train)
    if lead > 0:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        inverse_margin = 1 / lead
        log_norm = sum(math.log10(layer.weight.detach().norm()) for layer in layers) - math.log10(lead)
    errors = snapshot.train_error, snapshot.test_error - snapshot.train_error
    return ZooNetwork(
        trial.series, dict(trial.grid), trial.seed, snapshot.epoch, *errors, bits, inverse_margin, log_norm
    )


@dataclass(frozen=True)
class Zoo:
    networks: tuple[ZooNetwork, ...]

    @property
    def fitted(self) -> list[ZooNetwork]:
        return [network for network in self.networks if network.inverse_margin is not None]

    @cached_property
    def correlations(self) -> dict[tuple[str, str], RankCorrelation]:
        """Each measure against the gap: among all the networks at zero training error, and then within each series."""
        names = dict.fromkeys(network.series for network in self.networks if network.series)
        parts = [(OVERALL, self.fitted), *((name, [n for n in self.fitted if n.series == name]) for name in names)]
        return {
            (among, measure): kendall([getattr(n, measure) for n in networks], [n.gap for n in networks])
            for among, networks in parts
            for measure in MEASURES
        }

    def tables(self) -> list[Table]:
        header = ("among", "measure", "networks that fit", *TAU_COLUMNS)
        rows = [(among, MEASURES[measure], *found.cells()) for (among, measure), found in self.correlations.items()]
        names = ("series", *self.networks[0].settings, *list(asdict(self.networks[0]))[2:])
        each: list[list[Cell]] = [[n.series, *n.settings.values(), *astuple(n)[2:]] for n in self.networks]
        return [Table("correlations", header, rows, "z.3f"), Table("networks", names, each)]

    def to_dict(self) -> dict[str, list[dict]]:
        found = [{"among": among, "measure": name} | asdict(c) for (among, name), c in self.correlations.items()]
        return {"correlations": found, "networks": [asdict(network) for network in self.networks]}
