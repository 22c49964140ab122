"""The GRPO trainer. A step goes from prompts to scored groups, to a batch, and to its gradient."""
