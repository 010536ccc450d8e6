"""Like launch/train.py, but each rank also saves the state that it ends with."""

import sys

import torch

from trainer.cli import main
from trainer.loop import Trainer


def train_and_dump(self, train=Trainer.train):
    train(self)
    state = self.engine.state() | self.table.settled.state_dict(prefix="table.")
    torch.save(state, f"{self.run.path}/rank{self.ranks.rank}.pt")


if __name__ == "__main__":
    Trainer.train = train_and_dump
    sys.exit(main(["train", *sys.argv[1:]]))
