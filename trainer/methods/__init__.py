"""The training methods, by name."""

import difflib

from data_pipelines.errors import WinnowError
from data_pipelines.index import Samples, Split
from trainer.config import MethodSettings, Recipe
from trainer.methods.auto import Auto
from trainer.methods.base import CrossEntropy, Method, Setup
from trainer.methods.cdr import CDR
from trainer.methods.co_teaching import CoTeaching
from trainer.methods.confidence_penalty import ConfidencePenalty
from trainer.methods.dividemix import DivideMix
from trainer.methods.gce import GCE
from trainer.methods.jocor import JoCoR
from trainer.methods.label_smoothing import LabelSmoothing
from trainer.methods.mixup import Mixup, MixupSettings
from trainer.methods.mlc import MLC
from trainer.methods.mw_net import MWNet
from trainer.methods.peer_loss import PeerLoss
from trainer.methods.pnp import PNPHard, PNPSoft
from trainer.methods.sft import SFT
from trainer.methods.snscl import SNSCL
from trainer.methods.sym import SYM
from trainer.methods.weight_average import WeightAverage, WeightAverageSettings

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "ce": CrossEntropy,
    "label-smoothing": LabelSmoothing,
    "confidence-penalty": ConfidencePenalty,
    "gce": GCE,
    "sym": SYM,
    "peer-loss": PeerLoss,
    "co-teaching": CoTeaching,
    "jocor": JoCoR,
    "cdr": CDR,
    "sft": SFT,
    "mw-net": MWNet,
    "mlc": MLC,
    "dividemix": DivideMix,
    "pnp-hard": PNPHard,
    "pnp-soft": PNPSoft,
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


def check_method(recipe: Recipe, splits: dict[Split, Samples]) -> None:
    """Refuse what the method cannot do while the run folder is still free for another try."""
    method = method_class(recipe.method)
    if recipe.section(MixupSettings).alpha and not method.mixable:
        mixable = ", ".join(name for name, other in METHODS.items() if other.mixable)
        raise WinnowError(f"mixup.alpha does not work with {recipe.method}. It works with {mixable}.")
    method.check(splits)


def build_method(setup: Setup) -> Method:
    method = method_class(setup.recipe.method)(setup)
    if alpha := setup.recipe.section(MixupSettings).alpha:
        method = Mixup(method, alpha)
    if setup.recipe.method.endswith(_SNSCL):
        method = SNSCL(method)
    if momentum := setup.recipe.section(WeightAverageSettings).momentum:
        method = WeightAverage(method, momentum)
    return method


def method_sections() -> dict[str, type[MethodSettings]]:
    methods: list[type[Method]] = [SNSCL, Mixup, WeightAverage, *METHODS.values()]
    return {method.settings.key: method.settings for method in methods if method.settings}
