"""The mathematics of the label audit: features and labels in, probabilities out."""
