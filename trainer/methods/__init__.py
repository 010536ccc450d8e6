"""The training methods, by name."""

import difflib

from winnow.data_pipelines.errors import WinnowError
from winnow.trainer.config import MethodSettings, Recipe
from winnow.trainer.methods.auto import Auto
from winnow.trainer.methods.base import Context, CrossEntropy, Method
from winnow.trainer.methods.cdr import CDR
from winnow.trainer.methods.co_teaching import CoTeaching
from winnow.trainer.methods.confidence_penalty import ConfidencePenalty
from winnow.trainer.methods.dividemix import DivideMix
from winnow.trainer.methods.gce import GCE
from winnow.trainer.methods.jocor import JoCoR
from winnow.trainer.methods.label_smoothing import LabelSmoothing
from winnow.trainer.methods.meta_learner import MetaSettings
from winnow.trainer.methods.mixup import Mixup, MixupSettings
from winnow.trainer.methods.mlc import MLC
from winnow.trainer.methods.mw_net import MWNet
from winnow.trainer.methods.peer_loss import PeerLoss
from winnow.trainer.methods.pnp import PNPHard, PNPSoft
from winnow.trainer.methods.sft import SFT
from winnow.trainer.methods.snscl import SNSCL
from winnow.trainer.methods.snscl.settings import SNSCLSettings
from winnow.trainer.methods.sym import SYM
from winnow.trainer.methods.weight_average import WeightAverage, WeightAverageSettings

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


def trusted_per_class(recipe: Recipe) -> int:
    """How many of each class the method takes from `val`, and from a review, without a trusted split."""
    settings = recipe.section(method_class(recipe.method).settings_class())
    return settings.per_class_from_val if isinstance(settings, MetaSettings) and not recipe.audit_only else 0


def needs_pixels(recipe: Recipe) -> bool:
    """Whether training takes more of an image than one unchanged view, which kept tokens can stand for."""
    snscl, is_plain = recipe.section(SNSCLSettings), method_class(recipe.method) in (Auto, CrossEntropy)
    changes_views = recipe.section(MixupSettings).alpha or recipe.data.start_size
    return bool(not is_plain or changes_views or snscl.momentum_backbone or snscl.augmentation == "strong")


def check_method(recipe: Recipe, trusted_images: int) -> None:
    """Refuse what the method cannot do while the run folder is still free for another try."""
    traits = method_class(recipe.method).traits
    if recipe.section(MixupSettings).alpha and not traits.mixable:
        mixable = ", ".join(name for name, other in METHODS.items() if other.traits.mixable)
        raise WinnowError(f"mixup.alpha does not work with {recipe.method}. It works with {mixable}.")
    if traits.needs_trusted and not trusted_images:
        raise WinnowError(
            "This method learns from a few images whose labels are known to be right, and the data has "
            "none. Put about five for each class in a trusted/ folder beside train/, or pack them with "
            "`winnow pack --trusted SOURCE`. A val split whose labels are right will also do, and so will "
            "exported --labels in which a reviewer has settled images of most classes."
        )


def build_method(recipe: Recipe, context: Context) -> Method:
    method = method_class(recipe.method).from_recipe(recipe, context)
    if (mixup := recipe.section(MixupSettings)).alpha:
        method = Mixup(mixup, method)
    if recipe.method.endswith(_SNSCL):
        method = SNSCL(recipe.section(SNSCLSettings), method)
    if (average := recipe.section(WeightAverageSettings)).momentum:
        method = WeightAverage(average, method)
    return method


def method_sections() -> dict[str, type[MethodSettings]]:
    methods: list[type[Method]] = [SNSCL, Mixup, WeightAverage, *METHODS.values()]
    return {section.key: section for method in methods if (section := method.settings_class()).key}
