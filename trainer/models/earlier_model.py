"""Networks that start from the model of an earlier run."""

import torch

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import read_file
from winnow.trainer.models.checksum import load_verified
from winnow.trainer.models.network import Network
from winnow.trainer.runs.folder import RunFolder, reading


class EarlierModel:
    """The rows of its head are matched to `classes` by name."""

    def __init__(self, run: RunFolder, classes: list[str]) -> None:
        self.run, self._started = run, 0
        known = {name: row for row, name in enumerate(run.read_info().classes)}
        self._rows = torch.tensor([known.get(name, -1) for name in classes])
        self.new_classes = [name for name in classes if name not in known]
        with reading(run.model):
            self._tensors = load_verified(read_file(run.model))

    @torch.no_grad()
    def start(self, network: Network, has_backbone: bool) -> Network:
        """Only the first network gets the head, because a method's second must start differently."""
        head = network.classifier
        place = next(name for name, module in network.model.named_modules() if module is head)
        is_known = self._rows >= 0
        try:
            if not has_backbone:
                fresh = head.state_dict(prefix=f"{place}.")
                network.model.load_state_dict(self._tensors | fresh)
            for name, values in head.named_parameters(place) if is_known.any() and not self._started else ():
                trained = self._tensors[name][self._rows[is_known]].to(values.dtype)
                values[is_known] = trained
                values[~is_known] = trained.mean(dim=0)  # never the best class, until it has been learnt
        except (RuntimeError, KeyError) as error:
            raise WinnowError(f"--from: {self.run.model} does not fit this model. {error}") from error
        self._started += 1
        return network
