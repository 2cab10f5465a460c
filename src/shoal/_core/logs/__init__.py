"""How logs are held and bounded, by agents and by the control service alike.

A worker's output is cut into chunks. Its agent holds them until the head has saved them
(`_core/agent/logs/`), and the head keeps them for readers (`_core/control/logs/`). Whatever either
must drop leaves a gap in its place.
"""
