"""Episodes, from prompt to trajectory: a single answer, a conversation with tools, or a game."""
