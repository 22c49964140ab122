"""Helpers for `tools=` and `environment=`. docs/agents.md has examples."""

from fastgrpo.environments.processes import in_subprocess
from fastgrpo.environments.text_arena import textarena

__all__ = ["in_subprocess", "textarena"]
