"""Before the launch."""

IDS = {
    "installed": "signature capability",
    "memory": "memory_fit",
    "pairing": "pairing_audit",
}
