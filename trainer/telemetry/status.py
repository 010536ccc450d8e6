"""The latest figures of a run. Training only assigns to them; the exporter's thread reads them."""

import time
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class RankCounters:
    images: int = 0
    wait_seconds: float = 0.0
    compute_seconds: float = 0.0
    own_compute_seconds: float = 0.0
    damaged_images: int = 0


@dataclass
class LiveStatus:
    """Counters start from zero with the process, as Prometheus expects."""

    ranks: defaultdict[int, RankCounters] = field(default_factory=lambda: defaultdict(RankCounters))
    steps: int = 0
    skipped_steps: int = 0
    epoch: float = 0.0
    epochs: int = 0
    learning_rate: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    accuracy: dict[str, float] = field(default_factory=dict)
    noise_rate: float | None = None
    clean_share: float | None = None
    queue_fill: float | None = None
    checkpoint_interval: float | None = None
    last_progress_time: float = field(default_factory=time.time)
    last_checkpoint_time: float = field(default_factory=time.time)

    def note_progress(self) -> None:
        self.last_progress_time = time.time()
