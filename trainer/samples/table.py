"""What training knows about each sample.

All ranks hold the same settled scores. Each records its own pending ones, and they are joined once an epoch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from winnow.trainer.config import MixtureRule
from winnow.trainer.runtime.ranks import Ranks
from winnow.trainer.samples.mixture import contradicted_share, paper_reliability, reliability
from winnow.trainer.samples.sparse_rows import SparseRows


class Scores(nn.Module):
    """The model's opinion of each sample. The last row takes what padding writes."""

    observations: Tensor  # how many opinions `evidence` averages
    loss: Tensor  # of the given label, when the sample was last seen
    predicted: Tensor
    columns: Tensor  # whatever the method records

    def __init__(self, samples: int, class_count: int, columns: int) -> None:
        super().__init__()
        self.evidence = SparseRows(samples + 1, class_count)  # mean log-probabilities
        self.register_buffer("observations", torch.zeros(samples + 1, dtype=torch.float16))
        self.register_buffer("loss", torch.zeros(samples + 1))
        self.register_buffer("predicted", torch.zeros(samples + 1, dtype=self.evidence.classes.dtype))
        self.register_buffer("columns", torch.zeros(samples + 1, columns, dtype=torch.float16))

    def state(self) -> dict[str, Tensor]:
        return {f"evidence.{name}": tensor for name, tensor in self.evidence.state().items()} | {
            "observations": self.observations,
            "loss": self.loss,
            "predicted": self.predicted,
            "columns": self.columns,
        }


class SampleTable:
    def __init__(
        self, labels: Tensor, class_count: int, columns: Sequence[str] = (), mixture: MixtureRule = "guarded"
    ) -> None:
        """It lives on the device of `labels`."""
        self.mixture = mixture
        self.class_count = class_count
        self.column_names = tuple(columns)
        self.labels = labels.int()
        self.settled = Scores(len(labels), class_count, len(columns))
        self.pending = Scores(len(labels), class_count, len(columns))  # zero but for this rank's rows
        self.settled.to(labels.device)
        self.pending.to(labels.device)

    def __len__(self) -> int:
        return len(self.labels)

    def state(self) -> dict[str, Tensor]:
        """Of the settled scores."""
        return self.settled.state()

    @property
    def seen(self) -> Tensor:
        return self.settled.observations[:-1] > 0

    @property
    def loss(self) -> Tensor:
        """Against the given label; NaN for samples not yet seen."""
        return torch.where(self.seen, self.settled.loss[:-1], torch.nan)

    @property
    def mean_loss(self) -> Tensor:
        return torch.where(self.seen, -self.settled.evidence.given[:-1], torch.nan)

    @property
    def predicted(self) -> Tensor:
        return torch.where(self.seen, self.settled.predicted[:-1].long(), self.labels)

    def column(self, name: str) -> Tensor:
        return torch.where(
            self.seen, self.settled.columns[:-1, self.column_names.index(name)].float(), torch.nan
        )

    def evidence(self, rows: Tensor) -> Tensor:
        """[rows, classes]: log-probabilities averaged over the run, which resist memorisation."""
        return self.settled.evidence.read(rows, self.labels[rows].long())

    def reliability(self, column: str | None = None) -> Tensor:
        """The mixture's chance that each label is right, from the latest losses or a column of others."""
        losses = self.column(column) if column else self.loss
        if self.mixture == "paper":
            return paper_reliability(losses)
        return reliability(losses, self.labels.long(), self.class_count, self.contradicted_share())

    def contradicted_share(self) -> float:
        """By the run's mean predictions. A first score alone may be that of a nearly untrained model."""
        evidence, rows = self.settled.evidence, self.settled.observations[:-1] > 1
        scores = torch.column_stack([evidence.given, evidence.scores.float()])[:-1][rows].exp()
        others = (self.class_count - scores.shape[1]) * evidence.rest[:-1][rows].float().exp()
        best, columns = (scores / (scores.sum(dim=1) + others)[:, None]).topk(2, dim=1)
        return contradicted_share(best[:, 0] - best[:, 1], columns[:, 0] > 0)

    def record(self, rows: Tensor, mask: Tensor, logits: Tensor, columns: Tensor | None = None) -> None:
        """Note the logits of an unmixed weak view. In an epoch, only one rank may record a sample."""
        labels = self.labels[rows].long()
        log_probabilities = logits.log_softmax(dim=1).clamp(min=-50)
        observations = self.settled.observations[rows].float() + 1
        evidence = self.evidence(rows).lerp(log_probabilities, 1 / observations[:, None])
        rows = torch.where(mask & logits.isfinite().all(dim=1), rows, len(self))
        self.pending.evidence.write_logarithms(rows, labels, evidence)
        self.pending.observations[rows] = observations.half()
        self.pending.loss[rows] = -log_probabilities.gather(1, labels[:, None])[:, 0]
        self.pending.predicted[rows] = logits.argmax(dim=1).to(self.pending.predicted.dtype)
        if columns is not None:
            self.pending.columns[rows] = columns.half()

    def joined_pending(self, ranks: Ranks) -> dict[str, Tensor]:
        """A copy of every rank's pending scores. The table itself stays as it is."""
        pending = {name: tensor.clone() for name, tensor in self.pending.state().items()}
        for tensor in pending.values():
            tensor[-1] = 0
            if tensor.numel():
                ranks.merge(tensor)
        return pending

    def settle(self, ranks: Ranks, drawn: Tensor | None = None) -> None:
        """Only the samples `drawn` for training have new columns. Others may still have been scored."""
        pending = self.joined_pending(ranks)
        if drawn is not None:
            former = torch.where(self.seen[:, None], self.settled.columns[:-1], torch.nan)
            pending["columns"][:-1] = torch.where(drawn[:, None], pending["columns"][:-1], former)
        fresh, state = pending["observations"] > 0, self.settled.state()
        for name, new in pending.items():
            settled = state[name]
            torch.where(fresh.view(-1, *[1] * (new.dim() - 1)), new, settled, out=settled)
        for tensor in self.pending.buffers():
            tensor.zero_()

    def forget_scores(self, rows: Tensor) -> None:
        """Drop these samples' pending scores, except the method's columns."""
        for tensor in self.pending.buffers():
            if tensor is not self.pending.columns:
                tensor.index_fill_(0, rows, 0)
