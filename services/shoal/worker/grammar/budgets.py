"""What a caller's grammar may cost, and the errors for one that costs more.

llguidance counts most of its work, and those counts come first. It does not count all: completing the items
of an ambiguous grammar, forcing text, and much of compiling. That work is metered in CPU time, which does
not run while a busy machine does something else.
"""

from shoal.common.errors import Code, RequestError

# Counts of work. llguidance's defaults hold for the rest.
ROW_ITEMS = 2_000  # partial parses that are open at one place in the text
AMBIGUOUS_ROW_ITEMS = 400  # The work for each byte of an ambiguous parse is the cube of the row's size.
ABANDONED_SCHEMAS = 3  # Once this many lenient schemas have each killed a compile, all are left out.
SHARED_LEXER_FUEL = 200_000  # for one mask
PRIVATE_LEXER_FUEL = 1_000_000  # more, since a new process's lexer has no states to reuse

# CPU seconds. A request earns TOKEN_SECONDS for each token, replayed or new, and cannot save unused time.
# So a replay gets the same allowance as the original answer did. CPU time beyond that is the request's debt.
TOKEN_SECONDS = 0.025
MAX_DEBT_SECONDS = 5.0
RESTART_SECONDS = 1.0  # what a request is charged for each process that it needs to itself
SHARED_TOKEN_SECONDS = 0.008  # what a token earns while its request shares a process
SHARED_DEBT_SECONDS = 0.25  # With more debt, a request leaves the process that it shares.
QUICK_COMPILE_SECONDS = 0.05  # A longer compile goes on at low priority.
QUICK_MASK_SECONDS = 0.003  # No step waits for masks that take longer on average.
MOVABLE_COMPILE_SECONDS = 1.0  # After a longer compile, a stream is not moved just to run faster.
LENIENT_SCHEMA_SECONDS = 2.0  # A tool's lenient schema that takes longer to compile allows any object.
NICENESS = 15  # a small share of a contested core: streams keep their pace, and the work still ends

# Bytes, beyond what every grammar's process starts with.
PROCESS_MEMORY = 96 << 20
TOKEN_MEMORY = 1 << 10  # added for each token of the process's sequences
STACK = 4 << 20
ORDINARY_MEMORY = 8 << 20  # What a process uses beyond this is its excess memory.
EXCESS_MEMORY = 112 << 20  # the limit for all processes together
CACHE_MEMORY = 128 << 20  # When all processes together use more, the unused ones are ended.

# Wall-clock time, on top of --grammar-timeout, that a request waits for a process starved of CPU or memory.
MAX_WAIT_SECONDS = 300.0


def too_costly(message: str) -> RequestError:
    """The request would cost the same anywhere, so its status is one that no client retries."""
    return RequestError(Code.INVALID_ARGUMENT, message, reason="GRAMMAR_TOO_COSTLY")


def too_costly_midway(cause: str) -> RequestError:
    advice = "make it less ambiguous, or ask for less text"
    return too_costly(f"the grammar costs too much to follow through this output: {cause}; {advice}")


def failed_midway(cause: str) -> RequestError:
    return RequestError(Code.INTERNAL, f"the grammar failed midway: {cause[:400]}", reason="GRAMMAR_FAILED")


def busy(cause: str) -> RequestError:
    message = f"the worker is busy with costly grammars: {cause}"
    return RequestError(Code.RESOURCE_EXHAUSTED, message, reason="GRAMMARS_BUSY", retry_after=5.0)
