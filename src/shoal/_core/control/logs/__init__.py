"""What workers have printed, as the head keeps it. For commands, see `submissions/logs.py`."""
