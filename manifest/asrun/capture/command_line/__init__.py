"""Captures the arguments of the training process's command line, whatever parses them.

`words` reads any command line. Where a parser is hooked, that parser names and converts what it takes.
"""

from asrun.capture.command_line import line as line
from asrun.capture.command_line import parsers, spawning
from asrun.capture.composers import Composers

PARSER_WATCHERS = (parsers.ArgumentParsers, spawning.Spawning, Composers)
"""These may be attached before the command line is final, as in a trial. `line.CommandLine` may not."""
