"""What a model calls during a step, and the forward context that takes it to a backend."""
