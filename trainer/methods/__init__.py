"""The training methods, by name."""

import difflib

from data_pipelines.errors import WinnowError
from trainer.config import MethodSettings
from trainer.methods.auto import Auto
from trainer.methods.base import CrossEntropy, Method, Setup
from trainer.methods.snscl import SNSCL
from trainer.methods.weight_average import WeightAverage, WeightAverageSettings

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "ce": CrossEntropy,
}

_SNSCL = "+snscl"


def method_class(name: str) -> type[Method]:
    """The class behind a name, leaving SNSCL aside."""
    if name == f"auto{_SNSCL}":
        raise WinnowError("The method auto already includes SNSCL. Use --method auto.")
    if method := METHODS.get(name.removesuffix(_SNSCL)):
        return method
    names = [*METHODS, *(base + _SNSCL for base in METHODS if base != "auto")]
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
    raise WinnowError(
        f"There is no method {name!r}. Did you mean {nearest!r}? "
        f"The methods are {', '.join(METHODS)}; NAME{_SNSCL} adds SNSCL to one."
    )


def build_method(setup: Setup) -> Method:
    method = method_class(setup.recipe.method)(setup)
    if setup.recipe.method.endswith(_SNSCL):
        method = SNSCL(method)
    if momentum := setup.recipe.section(WeightAverageSettings).momentum:
        method = WeightAverage(method, momentum)
    return method


def method_sections() -> dict[str, type[MethodSettings]]:
    methods = (SNSCL, WeightAverage, *METHODS.values())
    return {method.settings.key: method.settings for method in methods if method.settings}
