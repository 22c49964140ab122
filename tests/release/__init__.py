"""Checks that programs and files from a release keep working with today's code.

The folder `2bd58ed` holds what that commit offered and wrote. Never edit it or write it again: if a test here fails,
then users of that release would fail too, so mend the library. These tests use only fastgrpo's public names.
"""

from pathlib import Path

RELEASE = Path(__file__).parent / "2bd58ed"
