"""`manifest run`: starts the command, and seals its record afterwards."""
