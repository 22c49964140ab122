"""Every use of vLLM, with the shims for its drift from 0.6.6 on. Each module imports vLLM only when it is called."""

KNOWN_RELEASES = "0.7.3, 0.10.2, 0.13.0, 0.19.1 and 0.35.0"
