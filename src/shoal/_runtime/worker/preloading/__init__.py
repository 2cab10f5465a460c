"""Heavy packages that a fork server imports once, so that its workers need not.

`importing` does that, and `safety` checks that the process can still be forked. `hidden` keeps the
packages out of a worker's sight until it imports them. At that moment `changes` finds out whether a
real import could differ, and if so `stale` moves the work to a cold worker.
`_core/agent/workers/preloading.py` decides what is imported, and when.
"""
