"""The benchmarks that only fastgrpo's developers run: `python -m benchmarks --help`.

They race fastgrpo against TRL on our own tasks, and count a GPU's work on torch's `meta` device.
To time a card, use `fastgrpo bench`. This package imports fastgrpo, and never the other way round.
"""
