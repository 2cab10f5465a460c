"""How what a node's workers print reaches the head."""
