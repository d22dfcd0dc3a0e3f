"""What a rank raises when a peer has gone or never came."""

import re

from ...protocol.values import Failure, Origin

_TRANSPORT = re.compile(
    r"gloo/transport|Connection (closed|reset) by|Timed out (waiting|after)|DistNetworkError|DistStoreError"
    r"|ncclRemoteError|NCCL communicator was aborted|Watchdog caught collective|connectFullMesh|wait timeout after"
    r"|failed to pass monitoredBarrier|in monitoredBarrier|Operation timed out!|Failed to recv, got 0 bytes"
    r"|is setting up NCCL communicator and retrieving|timed out in blocking wait"
)


def blames_peer(message: str) -> bool:
    return bool(_TRANSPORT.search(message))


def is_transport_error(failure: Failure) -> bool:
    """By the oldest exception of the chain: cleaning up after a real error often meets a closed connection."""
    return is_from_backend(*failure.chain[-1])


def is_from_backend(text: str, origin: Origin) -> bool:
    """The program's own connections break with the same words as those of the backend."""
    return origin in ("torch", "native") and text.startswith(("RuntimeError", "Dist")) and blames_peer(text)
