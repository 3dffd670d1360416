"""Measurements and gates."""

IDS = {
    "gate": "gate jitter",
    "measurement": "measurement comparison",
    "quoted": "quoted",
    "scope": "calibration coverage",
}
