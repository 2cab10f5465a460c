"""The part of the runtime that lives in every driver and worker.

Start with `client.py`. Its `Client` is the only way in for the API, the utilities and the tools,
and `current.client` is this process's instance. The other modules are behind it:

- `shell.py` builds the owner's state machines and gives them sockets, timers and the object store.
  `reactor.py` runs them, and has the locking rule. `driver.py` starts and ends a driver's shell.
- `objects.py`, `waiting.py`, `streams.py`, `actors.py`, `groups.py` and `definitions.py` hold the
  longer operations. `subscriptions.py`, `futures.py` and `awaiting.py` wait without blocking.
- `locations.py` finds where objects lie, and `scope.py` tells when one is no longer needed.
- `process_report.py` and `inventory.py` answer state queries, and `output.py` shows what workers
  print.
- `children/` lets the processes that a program starts take part in its job.
- `context.py` and `holders.py` are types shared with the API. `observer.py` is the hook for tools.
"""
