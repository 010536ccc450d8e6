"""Train an image classifier on wrongly labelled data, and list the wrong labels.

There is a function for each command. Each is imported on first use, so `import winnow` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "Dataset": "data_pipelines.index",
    "Evaluation": "trainer.runs.evaluation",
    "Summary": "trainer.runs.folder",
    "WinnowError": "data_pipelines.errors",
    "audit": "trainer.commands.audit",
    "evaluate": "trainer.commands.evaluate",
    "doctor": "trainer.commands.doctor",
    "export": "trainer.commands.export",
    "find_label_issues": "trainer.commands.find_label_issues",
    "k8s": "trainer.cluster.submission",
    "pack": "data_pipelines.packing.pack",
    "predict": "trainer.commands.predict",
    "report": "trainer.commands.report",
    "review": "trainer.commands.review",
    "train": "trainer.commands.train",
}

if TYPE_CHECKING:
    from winnow.data_pipelines.errors import WinnowError as WinnowError
    from winnow.data_pipelines.index import Dataset as Dataset
    from winnow.data_pipelines.packing.pack import pack as pack
    from winnow.trainer.cluster.submission import k8s as k8s
    from winnow.trainer.commands.audit import audit as audit
    from winnow.trainer.commands.doctor import doctor as doctor
    from winnow.trainer.commands.evaluate import evaluate as evaluate
    from winnow.trainer.commands.export import export as export
    from winnow.trainer.commands.find_label_issues import find_label_issues as find_label_issues
    from winnow.trainer.commands.predict import predict as predict
    from winnow.trainer.commands.report import report as report
    from winnow.trainer.commands.review import review as review
    from winnow.trainer.commands.train import train as train
    from winnow.trainer.runs.evaluation import Evaluation as Evaluation
    from winnow.trainer.runs.folder import Summary as Summary
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'winnow' has no attribute {name!r}")
        return getattr(import_module(f"winnow.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
