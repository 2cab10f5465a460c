"""How machines record cluster events, and how those reach the control service."""
