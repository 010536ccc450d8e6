"""How many images a device can train on at once."""

import psutil
import torch
from torch import Tensor

from winnow.trainer.models.network import Network
from winnow.trainer.runtime.device import autocast
from winnow.trainer.runtime.ranks import Ranks


def images_that_fit(network: Network, image_size: int, ranks: Ranks, bf16: bool) -> int:
    """How many images' activations fill half of this rank's memory."""

    def saved_bytes(images: int) -> int:
        sizes = {}

        def note(tensor: Tensor) -> None:
            sizes[tensor.data_ptr()] = tensor.nbytes
            held.append(tensor)  # or the next tensor would reuse its address

        held: list[Tensor] = []
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
            autocast(ranks.device, bf16),
        ):
            network(torch.zeros(images, 3, image_size, image_size, device=ranks.device))
        return sum(sizes.values())

    network.eval()
    per_image = max(1, saved_bytes(2) - saved_bytes(1))  # weights are saved too, but only once
    network.train()
    if ranks.on_gpu:
        torch.cuda.empty_cache()  # or what earlier passes left would count as taken
        memory = torch.cuda.mem_get_info(ranks.device)[0]  # what is free: the GPU may be shared
    else:
        memory = psutil.virtual_memory().total // (2 * ranks.local_size)
    # Ranks must agree on the number of steps, so the smallest device decides.
    fitting = torch.tensor(max(2, memory // (2 * per_image)), device=ranks.device)
    return int(ranks.start_gather(fitting)().min())
