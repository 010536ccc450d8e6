"""The tensors of a checkpoint, under the names that their owners give them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def flatten_state(sections: Mapping[str, Any]) -> dict[str, Tensor]:
    """Nested dicts of tensors and of torch's layers, as the live tensors by dotted name."""
    flat = {}
    for section, part in sections.items():
        if isinstance(part, Tensor):
            flat[section] = part
        else:
            inner = part.state_dict(keep_vars=True) if isinstance(part, nn.Module) else flatten_state(part)
            flat |= {f"{section}.{name}": tensor for name, tensor in inner.items()}
    return flat


def require_whole_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """A parameter or persistent buffer that `state` leaves out would silently start afresh on resuming."""
    named = set(state.values())
    if missing := [name for name, tensor in module.state_dict(keep_vars=True).items() if tensor not in named]:
        raise TypeError(f"{type(module).__name__}.state() leaves out {', '.join(missing)}.")


def section(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): state[key] for key in state if key.startswith(f"{name}.")}
