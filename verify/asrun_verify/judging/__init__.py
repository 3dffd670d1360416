"""Turns fields and evidence into verdicts, findings and a status."""
