from trainer.methods.base import CrossEntropy as Auto
