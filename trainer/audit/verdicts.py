from typing import NamedTuple
import numpy as np, torch
from trainer.mixture import reliability


class Verdicts(NamedTuple):
    verdict: np.ndarray
    suggested: np.ndarray
    clean_probability: np.ndarray
    no_class_probability: np.ndarray


def judge(table):
    r = reliability(table.mean_loss, table.labels.long(), table.class_count).numpy()
    return Verdicts(
        (r < 0.5).astype(int), table.evidence(torch.arange(len(table))).argmax(1).numpy(), r, 1 - r
    )
