"""`make gpu-check` and `make gpu-wheels`, for a GPU machine without a network, and the tests of both."""
