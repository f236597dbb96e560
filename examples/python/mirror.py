"""Copies every entry of all your cases into SQLite, exactly once, through any outage or restart."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import grpc

from caseledger.v1.ledger_pb2 import GetCaseRequest, ReplayRequest, WatchCasesRequest
from caseledger.v1.types_pb2 import LedgerPosition
from client import RETRY_PAUSE, Client, command_client, extend, node_options, transient

SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    case_id TEXT, log_index INTEGER, entry_hash TEXT, semantic_type TEXT, payload TEXT,
    PRIMARY KEY (case_id, log_index)
)"""
LAST = "SELECT log_index, entry_hash FROM entries WHERE case_id = ? ORDER BY log_index DESC LIMIT 1"


def copy_case(client: Client, database: sqlite3.Connection, case_id: str, goal: LedgerPosition) -> None:
    """Brings one case up to `goal`. The last row is the bookmark, so an entry and its bookmark are saved as one."""
    row = database.execute(LAST, (case_id,)).fetchone()
    if row is None:
        tail = client.genesis(GetCaseRequest(case_id=case_id, min_position=goal))
    else:
        tail = LedgerPosition(log_index=row[0], entry_hash=row[1])
    count = goal.log_index - tail.log_index
    if count <= 0:
        return
    # Behind a balancer this may reach a replica that is not that far yet. With `follow`, it waits.
    request = ReplayRequest(case_id=case_id, after=tail, limit=count, follow=True, exact=True)
    for response in client.ledger.Replay(request, metadata=client.metadata()):
        with database:
            for entry in response.entries:
                tail = extend(case_id, tail, entry)
                values = (case_id, entry.log_index, entry.entry_hash, entry.semantic_type, entry.payload_json)
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", values)


def mirror(client: Client, database: sqlite3.Connection, *, follow: bool) -> None:
    """Returns once all is copied, or with `follow` goes on for ever."""
    database.execute(SCHEMA)
    while True:
        # Each watch starts with every case's position, so nothing that moved between two watches is missed.
        watch = client.ledger.WatchCases(WatchCasesRequest(report_caught_up=not follow), metadata=client.metadata())
        try:
            for news in watch:
                if news.caught_up:
                    return
                copy_case(client, database, news.case_id, news.ledger_position)
        except grpc.RpcError as error:
            if not transient(error):
                raise
        finally:
            watch.cancel()
        time.sleep(RETRY_PAUSE)


def main() -> None:
    """The command line."""
    parser = node_options(__doc__)
    parser.add_argument("database", type=Path, help="the SQLite file; it is made if it is not there")
    parser.add_argument("--follow", action="store_true", help="go on copying, instead of stopping once caught up")
    args = parser.parse_args()
    os.umask(0o077)  # The copy is as confidential as the cases.
    with command_client(args) as client, closing(sqlite3.connect(args.database)) as database:
        mirror(client, database, follow=args.follow)


if __name__ == "__main__":
    main()
