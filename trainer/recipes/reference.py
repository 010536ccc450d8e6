"""docs/settings.md, generated from the settings classes by `make docs`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from winnow.trainer.recipes.loading import recipe_class

_INTRODUCTION = """# Settings

Generated from the settings classes by `make docs`. Give a setting as `--set KEY=VALUE`, or nested in a
[recipe](training.md#recipes).

| Key | Default | Meaning |
|---|---|---|
"""


def settings_reference() -> str:
    return _INTRODUCTION + "".join(_rows(recipe_class()(), ""))


def _rows(section: BaseModel, prefix: str) -> Iterator[str]:
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _rows(value, f"{prefix}{name}.")
        else:
            field = type(section).model_fields[name]
            choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
            meaning = " ".join((field.description or "").split()) + (f" One of {choices}." if choices else "")
            yield f"| `{prefix}{name}` | `{json.dumps(value)}` | {meaning} |\n"


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


if __name__ == "__main__":
    print(settings_reference(), end="")
