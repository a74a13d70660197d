"""OpenAI's JSON to and from the protos, with no transport: the HTTP port and `shoal batch` share it."""

from shoal.openai_format.errors import error_reply
from shoal.openai_format.fields import BadField, encode
from shoal.openai_format.replies import Choice, Reply
from shoal.openai_format.requests import READERS, Query

__all__ = ["READERS", "BadField", "Choice", "Query", "Reply", "encode", "error_reply"]
