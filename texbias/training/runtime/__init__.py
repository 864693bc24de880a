"""The state that a worker keeps between runs, and the selection of its fastest training step."""
