"""Random numbers keyed by purpose and position, so that no generator state needs saving."""

import numpy as np
from xxhash import xxh3_64_intdigest


def keyed_seed(*key: int | str) -> int:
    return xxh3_64_intdigest("/".join(map(str, key)).encode())


def keyed_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(keyed_seed(*key))
