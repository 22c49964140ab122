"""The GRPO trainer. One step: prompts -> rollouts -> rewards -> advantages -> packed batches -> loss."""
