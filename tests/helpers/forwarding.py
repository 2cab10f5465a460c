"""A port forward on loopback, like that of `ssh -L`, which a test can cut and start again."""

import contextlib
import queue
import socket
import threading
import time


class Forward:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self.bytes_to_target = 0
        self._port = 0
        self._sockets = []
        self._lock = threading.Lock()
        self.start()
        self.address = f"127.0.0.1:{self._port}"

    def start(self):
        listener = socket.create_server(("127.0.0.1", self._port), backlog=128)
        self._port = listener.getsockname()[1]
        self._sockets = [listener]
        threading.Thread(target=self._accept, args=(self._sockets,), daemon=True).start()

    def cut(self):
        """Ends every connection, with whatever was on its way, and refuses new ones."""
        with self._lock:
            while self._sockets:
                sock = self._sockets.pop()
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
                sock.close()

    def _accept(self, sockets):
        with contextlib.suppress(OSError, IndexError):
            listener = sockets[0]
            while True:
                near = listener.accept()[0]
                far = socket.create_connection(self._target)
                with self._lock:
                    if not sockets:
                        near.close()
                        far.close()
                        return
                    sockets += [near, far]
                for ends in (near, far), (far, near):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(*ends, far), daemon=True).start()

    def _copy(self, source, target, far):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                if target is far:
                    with self._lock:
                        self.bytes_to_target += len(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


class SlowForward(Forward):
    """Takes any amount at once, and passes it on through one queue, as a tunnel does."""

    def __init__(self, target, bytes_per_s, is_upload=False):
        """Only one direction is slow."""
        self._is_upload = is_upload
        self.queued_bytes = 0
        self.flowing = threading.Event()
        self.flowing.set()
        self._bytes_per_s = bytes_per_s
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._pass_on, daemon=True).start()
        super().__init__(target)

    def cut(self):
        super().cut()
        self._queue.put(None)

    def _copy(self, source, target, far):
        if (target is far) != self._is_upload:
            return super()._copy(source, target, far)
        with contextlib.suppress(OSError):
            while data := source.recv(2**14):
                with self._lock:
                    self.queued_bytes += len(data)
                self._queue.put((target, data))
        self._queue.put((target, b""))

    def _pass_on(self):
        for target, data in iter(self._queue.get, None):
            self.flowing.wait()
            time.sleep(len(data) / self._bytes_per_s)
            with self._lock:
                self.queued_bytes -= len(data)
            with contextlib.suppress(OSError):
                target.sendall(data) if data else target.shutdown(socket.SHUT_WR)
