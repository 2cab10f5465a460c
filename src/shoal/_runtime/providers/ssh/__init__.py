"""A cluster on the user's own machines, which are reached with the system's `ssh`.

`deployment` is `shoal up` and `shoal down`, which need to reach only the head. There, `provider`
sets up, starts and stops the workers for the autoscaler, so the user's own computer may go away.
Both act on a machine through `remote`, whose scripts end in the command `shoal ssh-node`.
"""
