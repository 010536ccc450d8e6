"""From the flags of `winnow k8s` to manifests. What could only fail in the cluster is refused here."""

import argparse
import json
import posixpath
import re
from pathlib import Path
from typing import Any

import yaml

from data_pipelines.errors import WinnowError
from data_pipelines.storage import is_url, url_scheme
from trainer.config import Recipe
from trainer.k8s.jobs import Training, indexed_job, job_set, packing_job
from trainer.k8s.pods import MAX_NAME_LENGTH, VOLUME_PATH, Manifest, Pod
from trainer.recipe_files import load_recipe

_DEFAULT_VOLUME = "winnow"
_CORES_PER_GPU = 6
_GIB_PER_GPU = 24
_PACKING_CORES = 8
_PACKING_GIB = 8


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Kubernetes' parser reads more plain words as numbers or booleans than PyYAML does, such as y and 1e3.
_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"^([yYnN]$|[-+.]?\d)"), None)


def to_yaml(manifests: list[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=120)


def manifests(
    options: argparse.Namespace, settings: dict[str, Any], pack_options: dict[str, Any]
) -> list[Manifest]:
    for option, least in (("nodes", 1), ("gpus", 0), ("retries", 0)):
        if getattr(options, option) < least:
            raise WinnowError(f"--{option} must be at least {least}.")
    pack_flags = [f"--{name.replace('_', '-')}={value}" for name, value in pack_options.items()]
    if options.pack:
        return _packing(options, pack_flags)
    if pack_flags:
        raise WinnowError(f"{pack_flags[0]} is for packing. Give it to a Job made with --pack.")
    return _training(options, settings)


def _packing(options: argparse.Namespace, flags: list[str]) -> list[Manifest]:
    for_training = {f"--{name}": getattr(options, name) for name in ("config", "method", "data", "labels")}
    for_training |= {"--set": options.settings, "--nodes": options.nodes > 1, "--gpus": options.gpus > 1}
    if given := [flag for flag, value in for_training.items() if value]:
        raise WinnowError(f"A --pack Job does not train. Leave out {', '.join(given)}.")
    if not options.out:
        raise WinnowError("Name the packed data set with --out, for example: --out s3://bucket/packed")
    sources = [place for place in (options.pack, options.test, options.val, options.trusted) if place]
    pod = _pod(options, "pack-", options.out, sources, 0, _PACKING_CORES, _PACKING_GIB)
    return packing_job(pod, options.pack, options.out, flags, options.retries)


def _training(options: argparse.Namespace, settings: dict[str, Any]) -> list[Manifest]:
    recipe = load_recipe(options.config, settings)
    if recipe.data.path is None or recipe.out is None:
        raise WinnowError("Name the data and the run folder, for example: --data packed/ --out runs/first")
    inputs = [place for place in (recipe.data.path, recipe.data.labels, recipe.model.weights) if place]
    ranks = max(1, options.gpus)
    pod = _pod(options, "", recipe.out, inputs, options.gpus, ranks * _CORES_PER_GPU, ranks * _GIB_PER_GPU)
    arguments = _recipe_arguments(options.config, settings, recipe)
    if "host" not in recipe.metrics.model_fields_set:
        arguments.append("--set=metrics.host=0.0.0.0")
    training = Training(pod, arguments, options.nodes, options.retries, recipe.metrics.port)
    return job_set(training) if options.jobset else indexed_job(training)


def _recipe_arguments(config: str | None, settings: dict[str, Any], recipe: Recipe) -> list[str]:
    """A shipped recipe is in the image. One from this machine travels as settings."""
    if config and Path(config).is_file():
        config, settings = None, recipe.model_dump(exclude_unset=True)
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [f"--config={config}"] * bool(config) + [f"--set={key}={text}" for key, text in texts.items()]


def _pod(
    options: argparse.Namespace, prefix: str, out: str, inputs: list[str], gpus: int, cores: int, gib: int
) -> Pod:
    for url in filter(is_url, inputs):
        url_scheme(url)
    if not (url_scheme(out) in ("s3", "gs") if is_url(out) else _is_on_volume(out)):
        raise WinnowError(
            f"A pod cannot keep anything at {out}. Give --out an s3:// or gs:// URL, "
            f"or a path on the volume: a relative one, or one under {VOLUME_PATH}."
        )
    uses_volume = any(not is_url(place) and _is_on_volume(place) for place in (out, *inputs))
    return Pod(
        name=_name_after(prefix + posixpath.basename(out.rstrip("/")))
        if options.name is None
        else options.name,
        image=options.image,
        cpus=options.cpus or str(cores),
        memory=options.memory or f"{gib}Gi",
        gpus=gpus,
        volume=options.volume or (_DEFAULT_VOLUME if uses_volume else None),
        secret=options.secret,
        service_account=options.service_account,
    )


def _is_on_volume(path: str) -> bool:
    absolute = posixpath.normpath(posixpath.join(VOLUME_PATH, path))
    return not path.startswith("~") and f"{absolute}/".startswith(f"{VOLUME_PATH}/")


def _name_after(text: str) -> str:
    name = "-".join(re.findall("[a-z0-9]+", text.lower()))
    return (name if name[:1].isalpha() else f"winnow-{name}")[:MAX_NAME_LENGTH].rstrip("-")
