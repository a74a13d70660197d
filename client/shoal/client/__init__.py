"""The Python client. Only the names in `__all__` are public.

Each call is written once, in `inference.py` or `admin.py`, as a function from arguments to a `Call`.
`blocking.py` and `asynchronous.py` send a `Call`, and `clients.py` makes each function a client's method.
"""

from shoal.client.asynchronous import AsyncStream
from shoal.client.blocking import Stream
from shoal.client.clients import Admin, AsyncAdmin, AsyncClient, Client
from shoal.client.errors import (
    Cancelled,
    InvalidRequest,
    Overloaded,
    ShoalError,
    StreamBroken,
    Timeout,
    Unavailable,
)
from shoal.client.listings import Caller, Operation, RequestPage, RequestStatus
from shoal.client.results import (
    Adapter,
    Batching,
    Cluster,
    Completion,
    ControlResult,
    Diagnostics,
    Generation,
    Model,
    Pool,
    Prompt,
    TokenDetail,
    ToolCall,
    Usage,
    WeightsSpan,
    WorkerResult,
    WorkerStatus,
)
from shoal.client.vectors import Embedding, Embeddings, RankedDocument, Ranking

__all__ = [
    "Adapter",
    "Admin",
    "AsyncAdmin",
    "AsyncClient",
    "AsyncStream",
    "Batching",
    "Caller",
    "Cancelled",
    "Client",
    "Cluster",
    "Completion",
    "ControlResult",
    "Diagnostics",
    "Embedding",
    "Embeddings",
    "Generation",
    "InvalidRequest",
    "Model",
    "Operation",
    "Overloaded",
    "Pool",
    "Prompt",
    "RankedDocument",
    "Ranking",
    "RequestPage",
    "RequestStatus",
    "ShoalError",
    "Stream",
    "StreamBroken",
    "Timeout",
    "TokenDetail",
    "ToolCall",
    "Unavailable",
    "Usage",
    "WeightsSpan",
    "WorkerResult",
    "WorkerStatus",
]
