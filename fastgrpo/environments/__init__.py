"""Helpers for `tools=`, `environment=` and `agent=`. docs/agents.md has examples."""

from fastgrpo.environments.processes import in_subprocess
from fastgrpo.environments.programs import agent_command
from fastgrpo.environments.text_arena import textarena

__all__ = ["agent_command", "in_subprocess", "textarena"]
