"""OpenAI's JSON to and from the protos, with no transport: the HTTP port and `shoal batch` share it."""

from shoal.apis.errors import error_reply
from shoal.apis.fields import BadField, encode
from shoal.apis.replies import Choice, Reply
from shoal.apis.requests import READERS, Query

__all__ = ["READERS", "BadField", "Choice", "Query", "Reply", "encode", "error_reply"]
