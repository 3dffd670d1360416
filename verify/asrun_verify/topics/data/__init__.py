"""Data."""

IDS = {
    "cache": "cache_stamp cache_fresh cache_bypassed",
    "files": "file_read",
    "loading": "encode_workers loader_workers",
    "order": "ranks_disjoint reshuffled",
    "prepared": "prepared_fresh",
    "seeds": "seed_in_force data_seed",
    "shapes": "model_batch model_length",
    "sources": "datasets_loaded sample_limit held_out_share",
}
