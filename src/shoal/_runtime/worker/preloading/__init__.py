"""Heavy packages that a fork server imports once, so that its workers need not.

`importing` does that, and checks that the process can still be forked. `hidden` keeps the packages
out of a worker's sight until it imports them. `_core/agent/workers/preloading.py` decides what is
imported, and when.
"""
