"""The entry for `deepspeed` and `torchrun`. It takes the flags of `winnow train`."""

import sys

from winnow.trainer.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
