"""`winnow k8s`: from options to manifests. What could only fail in the cluster is refused here."""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from xxhash import xxh3_64_hexdigest

from winnow.data_pipelines.errors import WinnowError
from winnow.data_pipelines.storage import is_url, url_scheme
from winnow.trainer.cluster.jobs import Training, indexed_job, job_set, packing_job
from winnow.trainer.cluster.pods import CACHES_ON_VOLUME, MAX_NAME_LENGTH, VOLUME_PATH, Manifest, Pod
from winnow.trainer.config import Recipe
from winnow.trainer.recipes.loading import load_recipe, named_settings
from winnow.trainer.runtime.device import CORES_PER_GPU

_DEFAULT_VOLUME = "winnow"
_GIB_PER_GPU = 24
_PACKING_CORES = 8
_PACKING_GIB = 8
_DIGEST_LENGTH = 6


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Kubernetes' parser reads more plain words as numbers or booleans than PyYAML does, such as y and 1e3.
_Dumper.add_implicit_resolver("!ambiguous", re.compile(r"^([yYnN]$|[-+.]?\d)"), None)


def to_yaml(manifests: list[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=120)


def k8s(
    image: str,
    data: str | None = None,
    out: str | None = None,
    *,
    config: str | None = None,
    method: str | None = None,
    labels: str | None = None,
    unlabelled: str | None = None,
    group_column: str | None = None,
    start_from: str | None = None,
    settings: Mapping[str, Any] | None = None,
    nodes: int = 1,
    gpus: int = 1,
    jobset: bool = False,
    pack: str | None = None,
    pack_options: Mapping[str, Any] | None = None,
    name: str | None = None,
    cpus: str | None = None,
    memory: str | None = None,
    volume: str | None = None,
    secret: str | None = None,
    service_account: str | None = None,
    retries: int = 3,
    resources: Mapping[str, str | int] | None = None,
    annotations: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """YAML for a Job that trains, or for one that packs the source `pack` with `pack_options`."""
    for option, value, least in (("nodes", nodes, 1), ("gpus", gpus, 0), ("retries", retries, 0)):
        if value < least:
            raise WinnowError(f"--{option} must be at least {least}.")
    for_both = {"unlabelled": unlabelled, "group_column": group_column} if pack else {}
    pack_options = {
        **(pack_options or {}),
        **{key: value for key, value in for_both.items() if value is not None},
    }
    pack_flags = [
        f"--{option.replace('_', '-')}" + ("" if value is True else f"={value}")
        for option, value in pack_options.items()
    ]

    def pod(prefix: str, out: str, inputs: list[str | None], gpus: int, cores: int, gib: int) -> Pod:
        uses_volume = _check_places(out, [place for place in inputs if place])
        claim = volume or (_DEFAULT_VOLUME if uses_volume else None)
        # A volume that only holds the inputs may be read-only.
        caches = {} if pack or is_url(out) else CACHES_ON_VOLUME
        return Pod(
            name=_name_after(prefix, out, claim) if name is None else name,
            image=image,
            cpus=cpus or str(cores),
            memory=memory or f"{gib}Gi",
            gpus=gpus,
            volume=claim,
            secret=secret,
            service_account=service_account,
            resources=_texts(resources),
            annotations=_texts(annotations),
            env=caches | _texts(env),
        )

    if pack:
        for_training = {"--config": config, "--method": method, "--data": data, "--labels": labels}
        for_training["--from"] = start_from
        _refuse_flags(for_training | {"--set": settings, "--nodes": nodes > 1, "--gpus": gpus > 1})
        if not out:
            raise WinnowError("Name the packed data set with --out, for example: --out s3://bucket/packed")
        sources = [pack, *map(pack_options.get, ("test", "val", "trusted"))]
        packer = pod("pack-", out, sources, 0, _PACKING_CORES, _PACKING_GIB)
        return to_yaml(packing_job(packer, pack, out, pack_flags, retries))
    if pack_flags:
        raise WinnowError(f"{pack_flags[0]} is for packing. Give it to a Job made with --pack.")

    settings = named_settings(
        settings, data, out, labels, method, unlabelled, start_from, group_column=group_column
    )
    recipe = load_recipe(config, settings)
    if (recipe.data.path or recipe.model.start_from) is None or recipe.out is None:
        raise WinnowError("Name the data and the run folder, for example: --data packed/ --out runs/first")
    inputs = [recipe.data.path, recipe.data.images, recipe.data.labels]
    inputs += [recipe.model.weights, recipe.audit.weights, recipe.model.start_from]
    ranks = max(1, gpus)
    trainer = pod("", recipe.out, inputs, gpus, ranks * CORES_PER_GPU, ranks * _GIB_PER_GPU)
    arguments = _recipe_arguments(config, settings, recipe)
    if "host" not in recipe.metrics.model_fields_set:
        arguments.append("--set=metrics.host=0.0.0.0")
    training = Training(trainer, arguments, nodes, retries, recipe.metrics.port)
    return to_yaml(job_set(training) if jobset else indexed_job(training))


def _texts(pairs: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (pairs or {}).items()}


def _refuse_flags(for_training: Mapping[str, object]) -> None:
    if given := [flag for flag, value in for_training.items() if value]:
        raise WinnowError(f"A --pack Job does not train. Leave out {', '.join(given)}.")


def _recipe_arguments(config: str | None, settings: dict[str, Any], recipe: Recipe) -> list[str]:
    """A shipped recipe is in the image. One from this machine travels as settings."""
    if config and Path(config).is_file():
        config, settings = None, recipe.model_dump(exclude_unset=True)
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
    return [f"--config={config}"] * bool(config) + [f"--set={key}={text}" for key, text in texts.items()]


def _check_places(out: str, inputs: list[str]) -> bool:
    """Refuse places that a pod cannot use. Returns whether any of them is on the volume."""
    for url in filter(is_url, inputs):
        url_scheme(url)
    if not (url_scheme(out) in ("s3", "gs") if is_url(out) else _is_on_volume(out)):
        raise WinnowError(
            f"A pod cannot keep anything at {out}. Give --out an s3:// or gs:// URL, "
            f"or a path on the volume: a relative one, or one under {VOLUME_PATH}."
        )
    return any(not is_url(place) and _is_on_volume(place) for place in (out, *inputs))


def _in_pod(path: str) -> str:
    return posixpath.normpath(posixpath.join(VOLUME_PATH, path))


def _is_on_volume(path: str) -> bool:
    return not path.startswith("~") and f"{_in_pod(path)}/".startswith(f"{VOLUME_PATH}/")


def _name_after(prefix: str, out: str, claim: str | None) -> str:
    """One name for each folder, however its path is written: its last part, and a digest of the whole."""
    folder = out.rstrip("/") if is_url(out) else f"{claim}:{_in_pod(out)}"
    words = "-".join(re.findall("[a-z0-9]+", prefix + posixpath.basename(folder).lower()))
    start = (words if words[:1].isalpha() else f"winnow-{words}")[: MAX_NAME_LENGTH - _DIGEST_LENGTH - 1]
    return f"{start.rstrip('-')}-{xxh3_64_hexdigest(os.fsencode(folder))[:_DIGEST_LENGTH]}"
