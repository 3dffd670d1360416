"""Keys that have no conventional name."""

IDS = {"spelling": "key_spelling", "key_acts": "key_acts"}
