"""Checks that programs and files from a release keep working with today's code.

Each folder that is named after a commit holds what that commit offered and wrote. Never edit one or
write it again: if a test here fails, then users of that release would fail too, so mend the
library. These tests use only fastgrpo's public names.
"""

from pathlib import Path

FIRST_RELEASE = Path(__file__).parent / "2bd58ed"  # Its checkpoints have format 1.
LATEST_RELEASE = Path(__file__).parent / "75520e9"  # format 2
