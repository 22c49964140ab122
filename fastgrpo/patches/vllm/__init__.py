"""All code that uses vLLM, for its releases from 0.6.6 on.

Each module imports vLLM only when a function needs it.
"""

KNOWN_RELEASES = "0.7.3, 0.10.2, 0.13.0, 0.19.1, 0.35.0 and 0.36.0"
