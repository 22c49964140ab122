"""Tests that need a GPU. Each holds on a real card and on the simulated one: `SIMULATED_GPU=75 pytest tests/gpu`."""
