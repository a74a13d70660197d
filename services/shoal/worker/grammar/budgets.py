"""What a caller's grammar may cost, and the errors for one that costs more.

llguidance counts most of its work, and those counts come first. It does not count all: completing the items
of an ambiguous grammar, forcing text, and much of compiling. That work is metered in CPU time, which does
not run while a busy machine does something else.
"""

from shoal.common.errors import Code, RequestError

# Counts of work. llguidance's defaults hold for the rest.
ROW_ITEMS = 2_000  # partial parses that are open at one place in the text
AMBIGUOUS_ROW_ITEMS = 400  # Each byte of an ambiguous parse costs the cube of this.
ABANDONED_SCHEMAS = 3  # After so many lenient schemas have each killed a compile, none is enforced.
SHARED_LEXER_FUEL = 200_000  # for one mask
PRIVATE_LEXER_FUEL = 1_000_000  # More, since a lexer that has just been rebuilt has no states to reuse.

# CPU seconds. Each token earns its request TOKEN_SECONDS, whether it is replayed or new, and nothing is saved
# up. So replaying an answer never costs more than making it was allowed to.
TOKEN_SECONDS = 0.025
MAX_DEBT_SECONDS = 5.0
RESTART_SECONDS = 1.0  # what a request is charged for each process that it needs to itself
SHARED_TOKEN_SECONDS = 0.008  # what a token earns while its request shares a process
SHARED_DEBT_SECONDS = 0.25  # With more debt, a request leaves the process that it shares.
QUICK_COMPILE_SECONDS = 0.05  # A longer compile goes on at low priority.
QUICK_MASK_SECONDS = 0.003  # No step waits for masks that take longer on average.
MOVABLE_COMPILE_SECONDS = 1.0  # After a longer compile, a stream is not moved just to run faster.
LENIENT_SCHEMA_SECONDS = 2.0  # A tool that is not strict and takes longer to compile allows any object.
NICENESS = 15  # a small share of a contested core: streams keep their pace, and the work still ends

# Bytes, beyond what every grammar's process starts with.
PROCESS_MEMORY = 96 << 20
TOKEN_MEMORY = 1 << 10  # more, for each token that the process follows
STACK = 4 << 20
ORDINARY_MEMORY = 8 << 20  # This much of each process does not count towards HEAVY_MEMORY.
HEAVY_MEMORY = 112 << 20  # of all processes together
CACHE_MEMORY = 128 << 20  # Beyond this in all, processes that no request uses are ended.

# By the clock, beyond --grammar-timeout: how long a request waits for a process that gets no CPU or memory.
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
