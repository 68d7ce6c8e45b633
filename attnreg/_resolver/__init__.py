"""From layer specs and a config to a plan."""
