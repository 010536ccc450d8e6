"""The pages: the report of one run, the same page served for review, and the comparison of several runs."""
