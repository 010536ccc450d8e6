"""A row of class scores for each sample, in a few bytes whatever the number of classes."""

import math

import torch
from torch import Tensor, nn

CANDIDATES = 4


class SparseRows(nn.Module):
    """Keeps the given label's score exactly, the best few other classes, and one score for all the rest."""

    given: Tensor
    classes: Tensor
    scores: Tensor
    rest: Tensor

    def __init__(self, samples: int, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        width = min(CANDIDATES, class_count - 1)
        class_type = torch.int16 if class_count <= 2**15 else torch.int32
        self.register_buffer("given", torch.zeros(samples))
        self.register_buffer("classes", torch.zeros(samples, width, dtype=class_type))
        self.register_buffer("scores", torch.zeros(samples, width, dtype=torch.float16))
        self.register_buffer("rest", torch.zeros(samples, dtype=torch.float16))

    def state(self) -> dict[str, Tensor]:
        return {"given": self.given, "classes": self.classes, "scores": self.scores, "rest": self.rest}

    def read(self, rows: Tensor, labels: Tensor) -> Tensor:
        """[rows, classes]."""
        dense = self.rest[rows, None].float().repeat(1, self.class_count)
        # Slots that were never filled all name class 0, and must not hide one that was.
        dense.scatter_reduce_(
            1, self.classes[rows].long(), self.scores[rows].float(), "amax", include_self=False
        )
        return dense.scatter_(1, labels[:, None], self.given[rows, None])

    def write_logarithms(self, rows: Tensor, labels: Tensor, dense: Tensor) -> None:
        """Store log-probabilities. The classes left over share theirs evenly, which keeps the total."""
        others = dense.scatter(1, labels[:, None], -torch.inf)
        scores, classes = others.topk(self.classes.shape[1], dim=1)
        left_over = others.scatter(1, classes, -torch.inf).logsumexp(dim=1)
        sharing = max(1, self.class_count - 1 - classes.shape[1])
        self.given[rows] = dense.gather(1, labels[:, None])[:, 0]
        self.classes[rows] = classes.to(self.classes.dtype)
        self.scores[rows] = scores.half()
        self.rest[rows] = (left_over - math.log(sharing)).clamp(min=-1e4).half()
