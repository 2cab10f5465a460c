"""Lets the processes that a driver, a task or an actor starts take part in its job.

A child becomes an owner of its own, with its own connections, the first time that it uses the API
or is sent a reference. Until then it runs none of this. It borrows the references that it has.

- `parents.py` tells a child whose child it is. It is light, so that `init` can import it at once.
- `joining.py` connects the child, and builds the three machines of a parent:
- `service.py` answers children, `forks.py` keeps objects for those that were forked, and
  `handovers.py` keeps objects whose references `multiprocessing` is carrying.
- `holders.py` finds the program's references and handles.
"""
