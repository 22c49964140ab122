"""Episodes: a single answer, a conversation with tools, or a game, from its prompt to its trajectory."""
