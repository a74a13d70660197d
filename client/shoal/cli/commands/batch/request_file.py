"""The input file. It is read several times, so a change to it during the run must be noticed."""

from array import array
from collections.abc import Iterator

from shoal.cli.commands.batch.digests import Digests, digests_of
from shoal.cli.commands.batch.lines import LineParser
from shoal.cli.input.records import JsonRecord, RecordFile
from shoal.cli.output.terminal import CommandError


class RequestFile:
    """Digests the whole file before anything runs, and from then on yields only unchanged records."""

    def __init__(self, records: RecordFile, parser: LineParser) -> None:
        self._records, self._flags = records, parser.flags
        self._digests = array("Q")
        for record in records:
            parser.check_flags(record)
            self._digests.append(int(digests_of(record, self._flags).exact, 16))
        self.name, self.total = records.name, len(self._digests)
        self._change: str | None = None

    def __iter__(self) -> Iterator[tuple[JsonRecord, Digests]]:
        """Ends at the first request that has changed. `find_change` then says how."""
        count = 0
        try:
            for record in self._records:
                if count == self.total:
                    self._change = f"it has grown, from line {record.line:,} on"
                    return
                digests = digests_of(record, self._flags)
                if int(digests.exact, 16) != self._digests[count]:
                    self._change = f"line {record.line:,} is not what it was"
                    return
                count += 1
                yield record, digests
        except CommandError as error:
            self._change = str(error)
            return
        if count < self.total:
            self._change = f"it ends after {count:,} requests"

    def find_change(self) -> str | None:
        """How the file has changed since the start, if it has, even in lines that were already run."""
        if not self._change:
            for _ in self:
                pass
        return self._change
