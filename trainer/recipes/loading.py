"""From a JSON recipe and command-line settings to a checked `Recipe`."""

import difflib
import json
from collections.abc import Iterator, Mapping
from functools import reduce
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails
from torch import nn

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.sources.detect import Data, is_location
from winnow.data_pipelines.storage import Location
from winnow.trainer.config import OWN_MODEL, Recipe
from winnow.trainer.methods import method_class, method_sections
from winnow.trainer.models.network import check_model_name
from winnow.trainer.recipes.deepspeed_section import check_deepspeed_section

SHIPPED = Path(str(files(__package__))).resolve()
_MAX_DEPTH = 64  # of a recipe's sections, and of recipes that extend recipes
# Only a run's config.json spells out all of these.
_WRITTEN_IN_FULL = {"audit_only", "scoring_pass", "test_every", "noise", "checkpoint", "metrics", "runtime"}


_BEFORE_THEY_WERE_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {"cache_trunk": False},
    "data": {"bicubic": False, "held_out_share": 0.0},
    "optimizer": {"layer_decay": 1.0},
}


class Request(NamedTuple):
    """A recipe, and which parts of it the user chose."""

    recipe: Recipe
    given: set[str]  # the keys that the command or the user's own recipe files set
    shipped: list[str]  # the shipped recipes that those name
    written: set[str]  # of `given`, those that someone wrote; a run's config.json sets every key
    held_data: Data = None  # in memory, in place of `data.path`
    own_model: nn.Module | None = None

    def asks_for(self, key: str) -> bool:
        """Whether the setting's value is a person's or a shipped recipe's, and not an earlier run's."""
        return key in self.written or not (key in self.given or self.recipe.model.start_from)


class _File(NamedTuple):
    content: dict[str, Any]
    own: dict[str, Any]  # the part of it that comes from no shipped recipe
    written: dict[str, Any]  # the part of that which comes from no run's config.json
    shipped: list[str]


def recipe_class() -> type[Recipe]:
    """`Recipe`, with a section for each method that has settings."""
    sections: dict[str, Any] = {key: (section, section()) for key, section in method_sections().items()}
    return create_model("Recipe", __base__=Recipe, **sections)


def load_recipe(config: Location | None = None, settings: Mapping[str, Any] | None = None) -> Recipe:
    return load_request(config, settings).recipe


def load_request(config: Location | None = None, settings: Mapping[str, Any] | None = None) -> Request:
    """`settings` overrides the file by dotted keys. A string is read as JSON unless its setting is text."""
    content, own, written, shipped = _read(str(config), Path(), (), {}) if config else _File({}, {}, {}, [])
    model = recipe_class()
    text_keys = {key for key, kind in setting_types(model) if kind in (str, str | None)}
    for key, value in (settings or {}).items():
        if isinstance(value, str) and (key not in text_keys or value == "null"):
            value = _json_or_text(value)
        if key.count(".") > _MAX_DEPTH or _is_deeper(value, _MAX_DEPTH):
            raise _too_deep(f"The setting {key:.60}")
        content, own, written = (_merge(each, nested(key, value)) for each in (content, own, written))
    try:
        recipe = model.model_validate(content)
    except ValidationError as error:
        raise WinnowError("\n".join(_explain(problem, model) for problem in error.errors())) from error
    method_class(recipe.method)
    check_deepspeed_section(recipe.deepspeed)
    for key, name in (("model.name", recipe.model.name), ("audit.model", recipe.audit.model)):
        if name and not (key == "model.name" and name.startswith(OWN_MODEL)):
            check_model_name(name, key)
    if recipe.audit_only and recipe.audit.probe is False:
        raise WinnowError("An audit has no evidence but its probe's. Leave out audit.probe=false.")
    # Choosing a command or a recipe is choosing between an audit and training, and the method.
    implied = {"audit_only", *(["method"] if shipped else [])}
    given, by_hand = (
        {key for key, _ in setting_types(model) if _holds(each, key)} for each in (own, written)
    )
    return Request(recipe, given | implied, shipped, by_hand)


def named_settings(
    settings: Mapping[str, Any] | None,
    data: Location | None,
    out: Location | None,
    labels: Location | None,
    method: str | None,
    unlabelled: str | None,
    start_from: Location | None = None,
    **source_options: Location | bool | None,
) -> dict[str, Any]:
    """`settings`, with those that have a flag of their own."""
    places = {"out": out, "labels": labels, "images": source_options.get("images"), "start_from": start_from}
    for name, place in places.items():
        if place is not None and not is_location(place):
            raise WinnowError(f"{name} is a {type(place).__name__}, where a path is needed.")
    named = {
        "data.path": data,
        "out": out,
        "data.labels": labels,
        "method": method,
        "data.unlabelled": unlabelled,
        "model.start_from": start_from,
        **{f"data.{name}": value for name, value in source_options.items()},
    }
    return {**(settings or {}), **{key: str(value) for key, value in named.items() if value is not None}}


def setting_types(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from setting_types(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field.annotation


def flatten(recipe: Recipe) -> dict[str, Any]:
    """Every setting, by its dotted key."""
    return {key: attrgetter(key)(recipe) for key, _ in setting_types(type(recipe))}


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Each value replaces the recipe's whole, even if it is a dict."""
    content = recipe.model_dump()
    for key, value in settings.items():
        *sections, name = key.split(".")
        reduce(dict.__getitem__, sections, content)[name] = value
    return type(recipe).model_validate(content)


def without_retired(content: dict[str, Any]) -> dict[str, Any]:
    """The config.json of a run of 0.1.0 has a section for `auto`, which now has no settings."""
    return {key: value for key, value in content.items() if key != "auto"}


def as_it_was_run(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config.json. A setting that is newer than the run gets the value that changes nothing."""
    config = {"smoothing": 0.0} | without_retired(config)
    return config | {
        section: neutral | config.get(section, {}) for section, neutral in _BEFORE_THEY_WERE_SETTINGS.items()
    }


def nested(key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    return {first: nested(rest, value) if rest else value}


def _read(name: str, folder: Path, extended_by: tuple[Path, ...], done: dict[Path, _File]) -> _File:
    """`done` has the files read so far: one may be extended along many ways."""
    places = [folder / name, SHIPPED / name, SHIPPED / f"{name}.json"]
    path = next(
        (place.resolve() for place in places if place.is_file() and place.resolve() not in extended_by), None
    )
    if path is None:
        if any(place.is_file() for place in places):
            raise WinnowError(f"The recipe {name} extends itself.")
        shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.json")))
        raise WinnowError(f"There is no recipe {name}. Give a path, or one of these: {shipped}.")
    if len(extended_by) > _MAX_DEPTH:
        raise WinnowError(
            f"{extended_by[0]} extends recipes more than {_MAX_DEPTH} deep. Merge some of them."
        )
    if path not in done:
        done[path] = _parse(path, extended_by, done)
    return done[path]


def _parse(path: Path, extended_by: tuple[Path, ...], done: dict[Path, _File]) -> _File:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise _too_deep(str(path)) from error
    except ValueError as error:
        raise WinnowError(f"{path} is not a valid JSON recipe: {error}.") from error
    if _is_deeper(content, _MAX_DEPTH):
        raise _too_deep(str(path))
    if not isinstance(content, dict):
        raise WinnowError(f'{path} must hold one JSON object, such as {{"epochs": 10}}.')
    content = without_retired(content)
    parents = content.pop("extends", [])
    names = parents if isinstance(parents, list) else [parents]
    parts = [_read(str(parent), path.parent, (*extended_by, path), done) for parent in names]
    whole = reduce(_merge, [*(part.content for part in parts), content])
    if path.parent == SHIPPED:
        return _File(whole, {}, {}, [path.name])
    own = reduce(_merge, [*(part.own for part in parts), content])
    by_hand = {} if content.keys() >= _WRITTEN_IN_FULL else content
    written = reduce(_merge, [*(part.written for part in parts), by_hand])
    return _File(whole, own, written, list(dict.fromkeys(name for part in parts for name in part.shipped)))


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return depth <= 0 or any(_is_deeper(each, depth - 1) for each in inside)


def _too_deep(what: str) -> WinnowError:
    return WinnowError(f"{what} is nested more than {_MAX_DEPTH} deep, which no setting is.")


def _holds(content: dict[str, Any], key: str) -> bool:
    first, _, rest = key.partition(".")
    return first in content and (not rest or _holds(content[first], rest))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"{key!r} is set twice")
        content[key] = value
    return content


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_sections else value
    return merged


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except RecursionError as error:
        raise _too_deep(f"The value {text:.20}...") from error
    except ValueError:
        return text


def _explain(problem: ErrorDetails, model: type[Recipe]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        message = problem["msg"].removeprefix("Value error, ")
        return (
            f"{key}: {message}."
            if problem["type"] == "value_error"
            else f"{key}: {message}, not {problem['input']!r:.200}."
        )
    value = problem["input"]
    while isinstance(value, dict) and value:  # the section itself is misspelt
        name, value = next(iter(value.items()))
        key += f".{name}"
    known = [name for name, _ in setting_types(model)]
    if key in known:
        return f"In a recipe, write {key} as {json.dumps(nested(key, value))}."
    same_name = [name for name in known if name.endswith(f".{key}")]
    nearest = (same_name or difflib.get_close_matches(key, known, 1, 0))[0]
    return f"There is no setting {key}. Did you mean {nearest}?"
