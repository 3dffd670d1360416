"""Checks to pair by hand."""

IDS = {
    "combined": "any_of means same_as",
    "effective_value": "in_force",
    "files": "json_value file_digest",
    "observed": "equal close bounds count changed unchanged",
    "resolved": "resolved_value ranks_asked",
    "code": "clean_tree imported_code",
}
