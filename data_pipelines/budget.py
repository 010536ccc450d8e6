"""A bound on what threads hold at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._changed = threading.Condition()
        self._queue = threading.Lock()  # or small shares would pass a large one for ever

    @contextmanager
    def share(self, amount: int) -> Iterator[None]:
        """Waits until `amount` is free. One that exceeds the total runs alone."""
        amount = min(amount, self._total)
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify()
