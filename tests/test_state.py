"""What the agent has stored is never lost without a word, and can be backed up and restored."""

import contextlib
import json
import shutil
import sqlite3
import stat

import pytest
from lab.waiting import wait_for

WAY_OUT = "xfilter state accept-loss"


@pytest.fixture
def stocked(agent, native_vm):
    """A VM with two rules and a setting."""
    vm = native_vm(agent, "web")
    agent("vm", "set", "web", "cpu-percent=20")
    for port in (1, 2):
        agent.add_rule(f"deny port {port} vm web")
    return vm


def contents(agent):
    acts = [act["action"] for act in agent.json("audit") if not act["action"].startswith("state")]
    return [rule["text"] for rule in agent.rules()], agent.vm()["settings"], acts


def keep_only_the_databases(agent):
    for file in agent.state_dir.iterdir():
        if file.suffix != ".db":
            shutil.rmtree(file) if file.is_dir() else file.unlink()


def edit(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        assert db.execute(statement).rowcount


def assert_it_refuses_to_start(agent, vm, file):
    for _ in range(2):
        done = agent.attempt("agent")
        assert done.returncode == 1 and file in done.stderr and WAY_OUT in done.stderr
    alerts = map(json.loads, (agent.state_dir / "alerts.jsonl").read_text().splitlines())
    (alert,) = (alert for alert in alerts if alert["kind"] == "store-damaged")
    assert file in alert["message"]
    (check,) = (
        c for c in json.loads(agent.attempt("doctor", "--json").stdout) if c["check"] == "store"
    )
    assert check["status"] == "problem" and file in check["finding"]
    assert not vm.reaches(1) and not vm.reaches(2)


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed later"])
def test_the_db_files_alone_hold_everything(agent, stocked, kill):
    before = contents(agent)
    if kill:
        logs = list(agent.state_dir.glob("*.db-wal"))
        wait_for(lambda: not any(log.stat().st_size for log in logs), "a checkpoint", 5)
    agent.stop(kill)
    keep_only_the_databases(agent)
    assert contents(agent.start()) == before and not stocked.reaches(1)


def empty(file):
    file.write_bytes(b"")


def garble(file, page=2):
    with file.open("r+b") as opened:
        opened.seek(4096 * (page - 1))
        opened.write(b"\xff" * 4096)


@pytest.mark.parametrize("damage", [empty, garble, lambda file: file.unlink()])
@pytest.mark.parametrize("file", ["xfilter.db", "fleet.db"])
def test_a_lost_store_keeps_the_filters_until_a_backup_is_restored(
    agent, stocked, tmp_path, file, damage
):
    before = contents(agent)
    agent("state", "backup", tmp_path / "backup")
    agent.stop()
    damage(agent.state_dir / file)
    assert_it_refuses_to_start(agent, stocked, file)
    agent("state", "restore", tmp_path / "backup")
    assert contents(agent.start()) == before and agent.events("store-damaged") == []


def test_a_bad_page_in_the_log_is_noticed(agent, stocked):
    log = agent.state_dir / "xfilter.db-wal"
    # A reader keeps the change in the log, as a kill just after it would.
    with contextlib.closing(
        sqlite3.connect(f"file:{agent.state_dir}/xfilter.db?mode=ro", uri=True)
    ) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM rules").fetchall()
        agent.add_rule("deny port 3 vm web")
        agent.stop(kill=True)
    pages = bytearray(log.read_bytes())
    pages[-100] ^= 0xFF
    log.write_bytes(pages)
    assert_it_refuses_to_start(agent, stocked, "xfilter.db")
    assert not stocked.reaches(3)
    agent("state", "accept-loss")
    assert [rule["port"] for rule in agent.start().rules()] == [1, 2]


def test_an_older_copy_or_an_empty_folder_is_noticed_while_the_filters_are_there(agent, stocked):
    agent.stop()
    older = (agent.state_dir / "xfilter.db").read_bytes()
    agent.start().add_rule("deny port 3 vm web")
    agent.stop()
    keep_only_the_databases(agent)
    (agent.state_dir / "xfilter.db").write_bytes(older)
    assert_it_refuses_to_start(agent, stocked, "xfilter.db")
    shutil.rmtree(agent.state_dir)
    assert_it_refuses_to_start(agent, stocked, "xfilter.db")

    # Nor does it take this release to have counted the changes.
    for count in agent.run_dir.glob("*-count"):
        count.unlink()
    assert "missing or empty" in agent.attempt("agent").stderr
    agent("state", "accept-loss")
    assert agent.start().json("vm", "list") == [] and stocked.reaches(1)


def test_one_damaged_rule_is_reported_and_the_rest_protect(agent, stocked):
    agent.stop()
    edit(agent.state_dir / "xfilter.db", "UPDATE rules SET rule = 'deny \x1b[2J' WHERE id = 1")
    assert [rule["port"] for rule in agent.start().rules()] == [2] and not stocked.reaches(2)
    event = agent.await_event("store-damaged")
    assert event["alert"] and event["message"].isprintable()
    assert all(part in event["message"] for part in ("xfilter.db", "row 1 ", WAY_OUT))
    assert "row 1 of the table rules" in agent.attempt("doctor").stdout
    assert agent.add_rule("deny port 3") == 3
    agent.stop()
    assert "row 1 of the table rules" in agent("state", "accept-loss")
    assert agent.start().events("store-damaged") == [] and len(agent.rules()) == 2


def test_a_damaged_vm_keeps_its_filters(agent, stocked):
    agent.stop()
    edit(agent.state_dir / "xfilter.db", "UPDATE vms SET uuid = 'no'")
    assert "table vms" in agent.start().await_event("store-damaged")["message"]
    assert not stocked.reaches(1)


@pytest.mark.parametrize(
    "damage", [empty, lambda file: edit(file, "UPDATE audit SET json = '{' WHERE id = 1")]
)
def test_a_history_that_has_lost_records_is_reported_and_goes_on(agent, stocked, damage):
    agent.stop()
    damage(agent.state_dir / "history.db")
    agent.start().add_rule("deny port 3")
    assert agent.json("audit")[-1]["action"] == "rule add" and not stocked.reaches(1)
    assert "history.db" in agent.await_event("store-damaged")["message"]


def test_a_damaged_history_is_named_and_keeps_nothing_else_from_a_backup(agent, stocked, tmp_path):
    agent.stop()
    history = agent.state_dir / "history.db"
    with contextlib.closing(sqlite3.connect(history)) as db:
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'audit'")
    garble(history, page)
    agent.start().add_rule("deny port 3")
    assert not stocked.reaches(3)
    for told in (
        agent.await_event("store-damaged")["message"],
        agent.attempt("audit").stderr,
        agent.attempt("doctor").stdout,
        agent.attempt("state", "backup", tmp_path / "backup").stderr,
    ):
        assert "history.db" in told and WAY_OUT in told
    agent.stop()
    agent("state", "accept-loss")
    agent.start().add_rule("deny port 4")
    assert agent.json("audit")[-1]["action"] == "rule add"
    agent.stop()
    assert agent.log.read_text().count("store-damaged") == 1
    agent("state", "restore", tmp_path / "backup")
    assert [rule["port"] for rule in agent.start().rules()] == [1, 2, 3]


@pytest.mark.parametrize("file", ["xfilter.db", "fleet.db"])
def test_what_the_first_release_stored_is_missed_too(agent, stocked, tmp_path, file):
    agent.stop()
    # It counted no changes.
    with contextlib.closing(sqlite3.connect(agent.state_dir / file)) as db:
        db.execute("PRAGMA application_id = 0")
    for folder in (agent.state_dir, agent.run_dir):
        (folder / f"{file}-count").unlink()
    agent.start().stop()
    empty(agent.state_dir / file)
    assert_it_refuses_to_start(agent, stocked, file)
    done = agent.attempt("state", "backup", tmp_path / "backup")
    assert done.returncode == 1 and file in done.stderr and not any(tmp_path.iterdir())


def test_a_backup_is_private_and_a_bad_one_changes_nothing(agent, stocked, tmp_path):
    backup, before = tmp_path / "backup", contents(agent)
    agent("state", "backup", backup)
    assert all(stat.S_IMODE(p.stat().st_mode) & 0o077 == 0 for p in [backup, *backup.rglob("*")])
    assert "exists already" in agent.attempt("state", "backup", backup).stderr
    assert "another agent" in agent.attempt("state", "restore", backup).stderr
    agent.stop()
    garble(backup / "fleet.db")
    for folder, cause in [(backup, "fleet.db"), (tmp_path, 'no "xfilter.db"')]:
        done = agent.attempt("state", "restore", folder)
        assert (
            done.returncode == 1 and "nothing is restored" in done.stderr and cause in done.stderr
        )
    assert contents(agent.start()) == before
