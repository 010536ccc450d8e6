"""Winnow for Python programs: the functions that the command line itself calls."""

from data_pipelines.errors import WinnowError
from data_pipelines.pack import pack
from trainer.audit.report import report
from trainer.export import export
from trainer.predict import predict
from trainer.train import audit, train

__all__ = ["WinnowError", "audit", "export", "pack", "predict", "report", "train"]
