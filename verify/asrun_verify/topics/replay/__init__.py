"""Replays: whether a saved or served model behaves as the trained one."""

IDS = {"prompts": "replayed_prompt", "stops": "replayed_stop", "outputs": "replayed_outputs"}
