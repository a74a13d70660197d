"""OpenAI's JSON to and from the protos, with no transport: the HTTP port and `shoal batch` share it."""

from shoal.openai_format.errors import error_reply
from shoal.openai_format.fields import BadField
from shoal.openai_format.replies import Reply
from shoal.openai_format.requests import READERS, Query

__all__ = ["READERS", "BadField", "Query", "Reply", "error_reply"]
