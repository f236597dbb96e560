"""A caseledger client: follows a case, checks its hash chain, and adds signed notes."""

import argparse
import hashlib
import ipaddress
import json
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import base58
import grpc
import jwt
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from caseledger.v1.ledger_pb2 import GetCaseRequest, ReplayRequest, SubmitRequest, SubmitResponse
from caseledger.v1.ledger_pb2_grpc import LedgerStub
from caseledger.v1.types_pb2 import CaseLedgerEntry, LedgerPosition

T = TypeVar("T")
RETRY_PAUSE = 0.25  # Seconds, as the nodes' RetryInfo asks.


class ChainError(Exception):
    """The node sent an entry that does not belong on the chain."""


def connect(server: str, ca: bytes | None = None) -> grpc.Channel:
    """Opens https://HOST:PORT, or http://HOST:PORT if the host is loopback."""
    url = urlsplit(server)
    # Pings find a dead connection under a quiet follow.
    options = [("grpc.keepalive_time_ms", 10_000), ("grpc.http2.max_pings_without_data", 0)]
    options.append(("grpc.max_reconnect_backoff_ms", 1_000))
    if url.scheme not in ("http", "https") or not url.hostname or not url.port:
        raise ValueError(f"{server} is not like https://HOST:PORT")
    target = f"[{url.hostname}]:{url.port}" if ":" in url.hostname else f"{url.hostname}:{url.port}"
    if url.scheme == "https":
        return grpc.secure_channel(f"dns:///{target}", grpc.ssl_channel_credentials(ca), options)
    try:
        loopback = ipaddress.ip_address(url.hostname).is_loopback
    except ValueError:
        loopback = url.hostname == "localhost"
    if not loopback:
        raise ValueError(f"refusing plaintext to {url.hostname}, which is not loopback: use https")
    # A proxy named in the environment would carry the plaintext off this machine.
    return grpc.insecure_channel(f"dns:///{target}", [*options, ("grpc.enable_http_proxy", 0)])


def digest(value: Any) -> bytes:
    """SHA-256 of the RFC 8785 form."""
    return hashlib.sha256(rfc8785.dumps(value)).digest()


def extend(case_id: str, tail: LedgerPosition, entry: CaseLedgerEntry) -> LedgerPosition:
    """Returns the position of an `exact` entry, once it is shown to follow `tail`."""
    index = tail.log_index + 1
    if (entry.case_id, entry.log_index, entry.prev_log_hash) != (case_id, index, tail.entry_hash):
        raise ChainError(f"entry {entry.log_index} does not follow position {tail.log_index}")
    hashed = {
        "case_id": entry.case_id,
        "log_index": entry.log_index,
        "object_id": entry.log_object_id,
        "payload_snapshot": json.loads(entry.payload_json),
        "prev_log_hash": entry.prev_log_hash,
        "received_at": entry.received_at,
        "semantic_type": entry.semantic_type,
        "term": None,
    }
    canonical = rfc8785.dumps(hashed["payload_snapshot"]) == entry.payload_json.encode()
    if not canonical or digest(hashed).hex() != entry.entry_hash:
        raise ChainError(f"entry {index} does not have the hash that it claims")
    return LedgerPosition(log_index=index, entry_hash=entry.entry_hash)


def reason(error: grpc.RpcError) -> str:
    """A refusal's ErrorInfo reason, or the name of the gRPC code if it has none."""
    status = rpc_status.from_call(error) if isinstance(error, grpc.Call) else None
    info = ErrorInfo()
    found = status is not None and any(detail.Unpack(info) for detail in status.details)
    return info.reason if found else error.code().name


def transient(error: grpc.RpcError) -> bool:
    """Whether the same call, with a fresh token, may succeed."""
    codes = grpc.StatusCode
    # A proxy or a node that resets a stream gives one of the last two.
    lost = error.code() in (codes.UNAVAILABLE, codes.DEADLINE_EXCEEDED, codes.CANCELLED, codes.INTERNAL)
    return lost or reason(error) in ("TOKEN_EXPIRED", "RATE_LIMITED")


def printable(text: str) -> str:
    """Escapes whatever could steer a terminal, reorder text or fake a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Client:
    """One actor's calls to one node, whose own actor is `audience`."""

    def __init__(self, channel: grpc.Channel, identity: Path, audience: str) -> None:
        self.ledger = LedgerStub(channel)
        self.audience = audience
        self.actor: str = json.loads((identity / "manifest.json").read_bytes())["actor"]
        self.key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex((identity / "signing.key").read_text()))
        self.token_seconds = 300

    def metadata(self) -> tuple[tuple[str, str]]:
        """The header of a call, with a fresh token."""
        claims = {"iss": self.actor, "aud": self.audience, "exp": int(time.time()) + self.token_seconds}
        return (("authorization", f"Bearer {jwt.encode(claims, self.key, algorithm='EdDSA')}"),)

    def call(self, method: Callable[..., T], request: object) -> T:
        """Makes a call that is safe to repeat, and repeats it for up to 30 s while the node is away."""
        deadline = time.monotonic() + 30
        while True:
            try:
                return method(request, metadata=self.metadata(), timeout=10)
            except grpc.RpcError as error:
                if not transient(error) or time.monotonic() > deadline:
                    raise
            time.sleep(RETRY_PAUSE)

    def genesis(self, request: GetCaseRequest) -> LedgerPosition:
        """The position before a case's entry 0, worked out from its seed."""
        seed = self.call(self.ledger.GetCase, request).case.seed
        genesis = hashlib.sha256(f"{request.case_id}|{seed.published}|{seed.owner}".encode()).hexdigest()
        return LedgerPosition(log_index=-1, entry_hash=genesis)

    def replay(self, case_id: str, *, follow: bool = False) -> Iterator[CaseLedgerEntry]:
        """Yields each entry from 0, checked. With `follow` it stays at the tail, and outlasts lost connections."""
        tail = self.genesis(GetCaseRequest(case_id=case_id))
        while True:
            # The hash in `after` makes a node with another history refuse, rather than go on.
            request = ReplayRequest(case_id=case_id, after=tail, follow=follow, exact=True)
            stream = self.ledger.Replay(request, metadata=self.metadata())
            try:
                for response in stream:
                    for entry in response.entries:
                        tail = extend(case_id, tail, entry)
                        yield entry
                return
            except grpc.RpcError as error:
                if not follow or not transient(error):
                    raise
            finally:
                stream.cancel()
            time.sleep(RETRY_PAUSE)

    def sign(self, activity: dict[str, Any]) -> dict[str, Any]:
        """Returns a complete activity with its eddsa-jcs-2022 proof."""
        key = "z" + base58.b58encode(b"\xed\x01" + self.key.public_key().public_bytes_raw()).decode()
        proof = {
            "type": "DataIntegrityProof",
            "cryptosuite": "eddsa-jcs-2022",
            "proofPurpose": "assertionMethod",
            "verificationMethod": f"did:key:{key}#{key}",
        }
        signature = self.key.sign(digest(proof) + digest(activity))
        return activity | {"proof": proof | {"proofValue": "z" + base58.b58encode(signature).decode()}}

    def note(self, case_id: str, text: str, act_id: str) -> SubmitResponse:
        """Adds a note, stamped with the node's tail. The same id and text again write nothing."""
        tail = self.call(self.ledger.GetCase, GetCaseRequest(case_id=case_id)).case.ledger_position
        activity = {
            "type": "Add",
            "object": {"type": "Note", "content": text},
            "id": act_id,
            "actor": self.actor,
            "context": case_id,
            "published": datetime.now(UTC).isoformat(timespec="microseconds"),
            "ledgerPosition": {"logIndex": tail.log_index, "entryHash": tail.entry_hash},
        }
        request = SubmitRequest(case_id=case_id, activity_json=json.dumps(self.sign(activity)))
        return self.call(self.ledger.Submit, request)


def describe(entry: CaseLedgerEntry) -> str:
    """One line for an entry, safe to print."""
    activity = json.loads(entry.payload_json)
    target = activity.get("object")
    text = target.get("content", "") if isinstance(target, dict) else ""
    return printable(f"{entry.log_index} {entry.semantic_type} {activity.get('actor')} {text}").rstrip()


def node_options(description: str | None) -> argparse.ArgumentParser:
    """The flags that say which node to call, and as whom."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--server", required=True, help="https://HOST:PORT, or http:// on loopback")
    parser.add_argument("--identity", required=True, type=Path, help="the folder with signing.key and manifest.json")
    parser.add_argument("--audience", required=True, help="the actor URI of the node")
    parser.add_argument("--tls-ca", type=Path, help="PEM certificates to trust instead of the usual roots")
    return parser


@contextmanager
def command_client(args: argparse.Namespace) -> Iterator[Client]:
    """A client for those flags. A failure ends the program with a message."""
    try:
        with connect(args.server, args.tls_ca.read_bytes() if args.tls_ca else None) as channel:
            yield Client(channel, args.identity, args.audience)
    except grpc.RpcError as error:
        sys.exit(printable(f"error: {reason(error)}: {error.details()}"))
    except (ChainError, OSError, ValueError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    """The command line."""
    parser = node_options(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("replay", help="print and check a case").add_argument("case")
    commands.add_parser("follow", help="the same, and wait for more").add_argument("case")
    note = commands.add_parser("note", help="add a signed note")
    note.add_argument("case")
    note.add_argument("text")
    note.add_argument("--id", default=uuid.uuid4().urn, help="the id of an earlier attempt, to retry it")
    args = parser.parse_args()
    with command_client(args) as client:
        if args.command == "note":
            print(printable(f"id {args.id}"), flush=True)  # First, so that a failed run can be retried.
            receipt = client.note(args.case, args.text, args.id)
            print(f"{'already' if receipt.duplicate else 'added'} at {receipt.ledger_position.log_index}")
        else:
            for entry in client.replay(args.case, follow=args.command == "follow"):
                print(describe(entry), flush=True)


if __name__ == "__main__":
    main()
