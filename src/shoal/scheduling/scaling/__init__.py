"""Which nodes to launch for the work that waits. `plan.plan` is the way in."""
