"""Which labels are wrong: verdicts, the label table and the report."""
