"""Like launch/train.py, but each rank also saves the state that it ends with."""

import sys

import torch

from winnow.trainer.cli import main
from winnow.trainer.training.loop import Trainer


def train_and_dump(self, train=Trainer.train):
    train(self)
    state = self.state()
    torch.save(state, f"{self.run.path}/rank{self.ranks.rank}.pt")


if __name__ == "__main__":
    Trainer.train = train_and_dump
    sys.exit(main(["train", *sys.argv[1:]]))
