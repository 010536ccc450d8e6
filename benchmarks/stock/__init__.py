"""The baselines: scripts as a competent user would write them. They import nothing of Winnow's."""
