"""Reads what asrun recorded: launches, evidence files and the seal."""
