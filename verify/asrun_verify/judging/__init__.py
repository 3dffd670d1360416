"""From fields and evidence to verdicts, findings and a status."""
