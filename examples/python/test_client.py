"""Tests the client against a real case-manager."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import grpc
import pytest

from caseledger.v1.ledger_pb2 import CreateCaseRequest, ReplayResponse
from caseledger.v1.types_pb2 import CaseLedgerEntry
from client import ChainError, Client, connect, reason

MANAGER = "https://manager.example"
VENDOR = "https://vendor.example"
DEADLINE = 20


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come to hold"
        time.sleep(0.02)


class Manager:
    """A case-manager with one enrolled actor, whose acts need a proof."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("CASELEDGER_")}
        self.env |= {"CASELEDGER_CONFIG": str(folder / "config"), "PYTHONUTF8": "1"}
        for name, actor in (("manager", MANAGER), ("vendor", VENDOR)):
            new = ["caseledger", "identity", "new", "--validator", "--actor", actor, "--dir", name]
            self.run(*new, "--master-key", f"{name}.key").check_returncode()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url = f"http://{self.address}"

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, encoding="utf-8", timeout=DEADLINE
        )

    def cli(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        script = str(Path(__file__).with_name("client.py"))
        options = ["--server", self.url, "--identity", "vendor", "--audience", MANAGER]
        return self.run(sys.executable, script, *options, *arguments)

    def start(self) -> None:
        command = ["case-manager", "--data", "data", "--identity", "manager", "--enrol", "vendor/manifest.json"]
        self.process = subprocess.Popen([*command, "--listen", self.address], cwd=self.folder, env=self.env)

        def serving() -> bool:
            assert self.process.poll() is None, "the manager has exited"
            return self.run("caseledger", "health", "--server", self.url).returncode == 0

        wait_until(serving)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait(DEADLINE)


@pytest.fixture
def manager(tmp_path: Path) -> Iterator[Manager]:
    manager = Manager(tmp_path)
    try:
        manager.start()
        yield manager
    finally:
        manager.kill()


@pytest.fixture
def client(manager: Manager) -> Iterator[Client]:
    with connect(manager.url) as channel:
        yield Client(channel, manager.folder / "vendor", MANAGER)


@pytest.fixture
def case(client: Client) -> str:
    request = CreateCaseRequest(name="Débordement", id=uuid.uuid4().urn)
    return client.call(client.ledger.CreateCase, request).case.seed.case_id


@pytest.fixture
def followed(manager: Manager, client: Client, case: str) -> Iterator[tuple[list[CaseLedgerEntry], Client]]:
    """What a follower on another thread has seen so far, and its client."""
    seen: list[CaseLedgerEntry] = []
    with ThreadPoolExecutor() as pool, connect(manager.url) as channel:
        follower = Client(channel, manager.folder / "vendor", MANAGER)
        follower.ledger.Replay = Mock(wraps=follower.ledger.Replay)

        def follow() -> None:
            for entry in follower.replay(case, follow=True):
                seen.append(entry)

        running = pool.submit(follow)
        wait_until(lambda: seen)
        yield seen, follower
        assert not running.done(), running.exception()


def texts(entries: list[CaseLedgerEntry]) -> list[str]:
    notes = (entry for entry in entries if entry.semantic_type == "add_note_to_case")
    return [json.loads(entry.payload_json)["object"]["content"] for entry in notes]


def test_non_ascii_text_is_signed_and_hashed_alike_on_both_sides(client: Client, case: str) -> None:
    text = 'é e\u0301 脆弱性 🔒 שלום \u2028 \x7f \x00 "\\'
    client.note(case, text, "urn:test:é")
    assert texts(list(client.replay(case))) == [text]


def test_a_retry_writes_nothing_and_an_id_serves_one_note(client: Client, case: str) -> None:
    first = client.note(case, "once", "urn:test:1")
    again = client.note(case, "once", "urn:test:1")
    assert (first.duplicate, again.duplicate) == (False, True)
    assert again.ledger_position == first.ledger_position
    with pytest.raises(grpc.RpcError) as refusal:
        client.note(case, "another", "urn:test:1")
    assert reason(refusal.value) == "ID_REUSED"
    assert texts(list(client.replay(case))) == ["once"]


@pytest.mark.parametrize("change", [{"proof": None}, {"object": {"type": "Note", "content": "altered"}}])
def test_the_manager_really_checks_the_proof(client: Client, case: str, change: dict[str, Any]) -> None:
    sign = client.sign
    client.sign = lambda activity: {k: v for k, v in (sign(activity) | change).items() if v is not None}
    with pytest.raises(grpc.RpcError) as refusal:
        client.note(case, "signed", "urn:test:1")
    assert reason(refusal.value) == "BAD_PROOF"


def test_a_follow_and_a_note_outlast_a_killed_manager(
    manager: Manager, client: Client, case: str, followed: tuple[list[CaseLedgerEntry], Client]
) -> None:
    seen, follower = followed
    client.note(case, "before", "urn:test:1")
    wait_until(lambda: texts(seen) == ["before"])
    manager.kill()
    with ThreadPoolExecutor() as pool:
        during = pool.submit(client.note, case, "during", "urn:test:2")
        wait_until(lambda: follower.ledger.Replay.call_count > 2)
        manager.start()
        during.result(DEADLINE)
    client.note(case, "after", "urn:test:3")
    wait_until(lambda: "after" in texts(seen))
    assert texts(seen) == ["before", "during", "after"]
    assert seen == list(client.replay(case))


def test_a_follow_outlasts_its_token(manager: Manager, client: Client, case: str) -> None:
    with ThreadPoolExecutor() as pool, connect(manager.url) as channel:
        follower = Client(channel, manager.folder / "vendor", MANAGER)
        follower.token_seconds = 2
        follower.ledger.Replay = Mock(wraps=follower.ledger.Replay)
        seen = pool.submit(lambda: list(islice(follower.replay(case, follow=True), 2)))
        wait_until(lambda: follower.ledger.Replay.call_count > 1)
        client.note(case, "later", "urn:test:1")
        assert texts(seen.result(DEADLINE)) == ["later"]


def alter(entries: list[CaseLedgerEntry]) -> None:
    entries[1].payload_json = entries[1].payload_json.replace('"vulnerable"', '"safe"')


def shadow(entries: list[CaseLedgerEntry]) -> None:
    """A repeated name, which parsers that keep the first would read differently."""
    entries[1].payload_json = '{"object":"safe",' + entries[1].payload_json[1:]


def backdate(entries: list[CaseLedgerEntry]) -> None:
    entries[1].received_at = "2001-01-01T00:00:00.000000+00:00"


def skip(entries: list[CaseLedgerEntry]) -> None:
    del entries[1]


def repeat(entries: list[CaseLedgerEntry]) -> None:
    entries.insert(1, entries[0])


@pytest.mark.parametrize("tamper", [alter, shadow, backdate, skip, repeat])
def test_a_tampered_entry_is_caught_before_it_is_yielded(
    client: Client, case: str, tamper: Callable[[list[CaseLedgerEntry]], None]
) -> None:
    client.note(case, "vulnerable", "urn:test:1")
    client.note(case, "last", "urn:test:2")
    entries = list(client.replay(case))
    tamper(entries)
    client.ledger.Replay = Mock(return_value=Mock(__iter__=lambda _: iter([ReplayResponse(entries=entries)])))
    with closing(client.replay(case)) as replay:
        assert next(replay).log_index == 0
        with pytest.raises(ChainError):
            next(replay)


def test_a_tampered_seed_is_caught(client: Client, case: str) -> None:
    get_case = client.ledger.GetCase

    def with_another_owner(request: object, **options: Any) -> object:
        response = get_case(request, **options)
        response.case.seed.owner = MANAGER
        return response

    entries = list(client.replay(case))
    client.ledger.GetCase = with_another_owner
    client.ledger.Replay = Mock(return_value=Mock(__iter__=lambda _: iter([ReplayResponse(entries=entries)])))
    with pytest.raises(ChainError):
        next(client.replay(case))


def test_the_command_line_prints_text_without_escapes(manager: Manager, case: str) -> None:
    note = ("note", case, "é🔒 \x1b[2J\x9b\u202e\n9 fake", "--id", "urn:test:1")
    assert manager.cli(*note).stdout == "id urn:test:1\nadded at 1\n"
    assert manager.cli(*note).stdout == "id urn:test:1\nalready at 1\n"
    lines = manager.cli("replay", case).stdout.splitlines()
    assert lines[1:] == [rf"1 add_note_to_case {VENDOR} é🔒 \x1b[2J\x9b\u202e\n9 fake"]


def test_the_command_line_names_a_refusal(manager: Manager) -> None:
    result = manager.cli("follow", uuid.uuid4().urn)
    assert result.returncode == 1
    assert result.stderr.startswith("error: CASE_NOT_FOUND: ")


@pytest.mark.parametrize(
    "server", ["http://192.0.2.1:1", "http://127.0.0.1.example:1", "http://localhost:1@node.example:1", "localhost:1"]
)
def test_plaintext_is_refused_off_loopback(monkeypatch: pytest.MonkeyPatch, server: str) -> None:
    monkeypatch.setattr(grpc, "insecure_channel", Mock(side_effect=AssertionError("it dialled")))
    with pytest.raises(ValueError, match="https"):
        connect(server)


def test_a_mirror_has_each_entry_once_after_it_and_the_node_have_been_killed(
    manager: Manager, client: Client, case: str
) -> None:
    script = str(Path(__file__).with_name("mirror.py"))
    command = [sys.executable, script, "--server", manager.url, "--identity", "vendor", "--audience", MANAGER, "copy"]

    def copied() -> list[tuple[str, int, str]]:
        with closing(sqlite3.connect(manager.folder / "copy")) as database:
            return sorted(database.execute("SELECT case_id, log_index, entry_hash FROM entries"))

    manager.run(*command).check_returncode()
    assert len(copied()) == 1
    assert (manager.folder / "copy").stat().st_mode & 0o077 == 0
    later = client.call(client.ledger.CreateCase, CreateCaseRequest(name="later", id="urn:test:0")).case.seed.case_id
    with subprocess.Popen([*command, "--follow"], cwd=manager.folder, env=manager.env) as follower:
        try:
            client.note(case, "before the restart", "urn:test:1")
            wait_until(lambda: len(copied()) == 3)
            manager.kill()
            manager.start()
            client.note(later, "after the restart", "urn:test:2")
            wait_until(lambda: len(copied()) == 4)
            client.note(later, "as the mirror is killed", "urn:test:3")
        finally:
            follower.kill()
    manager.run(*command).check_returncode()
    entries = [entry for each in (case, later) for entry in client.replay(each)]
    assert copied() == sorted((entry.case_id, entry.log_index, entry.entry_hash) for entry in entries)
    assert len(entries) == 5
