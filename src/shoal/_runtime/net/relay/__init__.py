"""Lets a driver take part through the head's port alone, although nothing can connect to it.

Every connection between such a *relayed* node and another node passes through the control
service's process, which copies its bytes and looks at none. A request is one line, after the usual
handshake:

    DIAL <to> <purpose> <from>   connect me to that host:port. The reply is OK, REFUSED or FAILED
    LISTEN <host>                call me here for this relayed host. The relay sends CALL <number>
    ANSWER <number>              here is the connection that you called for. The relay sends DIAL
    ENDS                         the two ends of this connection, as the head sees them

The relay remembers nothing that matters. When a connection breaks, or the service restarts, the
reliable channels at the two ends connect anew and send again what was not acknowledged.
"""
