"""`brokerctl metrics`, as Prometheus's own parser reads it."""

import json
import re
import subprocess
import urllib.request

import brokerd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import COMMANDS, DEADLINE, MIB, ROOT

pytestmark = pytest.mark.usefixtures("daemon")


def brokerctl(*words, stdin=b""):
    command = [COMMANDS / "brokerctl", *words]
    return subprocess.check_output(command, input=stdin, timeout=DEADLINE).decode()


class Scrape:
    def __init__(self, text=None):
        self.text = text or brokerctl("metrics")
        self.families = list(text_string_to_metric_families(self.text))
        samples = [sample for family in self.families for sample in family.samples]
        self.values = {(s.name, frozenset(s.labels.items())): s.value for s in samples}
        assert len(self.values) == len(samples), "a series is there twice"

    def __call__(self, name, **labels):
        return self.values[f"brokerd_{name}", frozenset(labels.items())]

    def all(self, name):
        return [
            (dict(labels), value)
            for (family, labels), value in self.values.items()
            if family == f"brokerd_{name}"
        ]


def test_the_values_are_the_daemons():
    jobs = brokerd.Queue(8, name="jobs")
    jobs.put_many([b"a", b"bb", b"ccc", bytes(MIB)])
    jobs.get()
    with jobs.claim():
        before = json.loads(brokerctl("queue", "show", "jobs", "--json"))["oldest_age_us"]
        metric = Scrape()
        after = json.loads(brokerctl("queue", "show", "jobs", "--json"))["oldest_age_us"]
    expected = {
        "ready_messages": 2,
        "in_flight_messages": 1,
        "bytes": MIB + 3,
        "max_messages": 8,
        "put_total": 4,
        "done_total": 1,
    }
    assert {name: metric(f"queue_{name}", queue="jobs") for name in expected} == expected
    assert before / 1e6 <= metric("queue_oldest_age_seconds", queue="jobs") <= after / 1e6
    assert metric("up") == 1
    assert metric("arena_budget_bytes") == 256 * MIB
    assert metric("arena_live_bytes") >= MIB
    assert sum(claims for _, claims in metric.all("client_claims")) == 1
    assert json.loads(brokerctl("metrics", "--json"))["queues"][0]["name"] == "jobs"


def test_every_family_has_a_type_and_is_in_the_manual():
    manual = (ROOT / "docs/monitoring.md").read_text()
    metric = Scrape()
    assert {family.type for family in metric.families} == {"counter", "gauge", "histogram"}
    assert all(family.documentation for family in metric.families)
    names = re.findall(r"^# TYPE (\S+)", metric.text, re.MULTILINE)
    assert sorted(names) == sorted(set(re.findall(r"\bbrokerd_\w+", manual)))


def test_names_stay_text(daemon):
    names = ['a"} 1', "back\\slash\\", "\\n", "x,y={z} # é 名"]
    for name in [*names, "a\u202ez", "a\\u{202e}z"]:
        brokerctl("queue", "create", name)
    _client = brokerd._native.Client(daemon.socket, None, 'c"} 1\nbrokerd_up 0\x1b[2J')

    metric = Scrape()
    assert all(metric("queue_ready_messages", queue=name) == 0 for name in names)
    assert len(metric.all("queue_ready_messages")) == len(names) + 2
    clients = [labels["client"] for labels, _ in metric.all("client_connections")]
    assert 'c"} 1\\nbrokerd_up 0\\u{1b}[2J' in clients
    assert metric.text.replace("\n", "").isprintable()


def test_queues_without_a_name_of_their_own_are_told_apart():
    _held = [brokerd.Queue(), brokerd.Queue(), brokerd.Queue(name="news")]
    brokerctl("queue", "delete", "news")
    brokerctl("put", "news", stdin=b"x")
    topic = brokerd.Topic("news")
    _subscriptions = [topic.subscribe(), topic.subscribe(), topic.subscribe(group="g")]
    topic.publish(b"x")

    metric = Scrape()
    assert len(metric.all("queue_ready_messages")) == 7
    assert metric("queue_ready_messages", queue="news") == 1
    assert metric("queue_ready_messages", topic="news", group="g") == 1
    assert metric("topic_subscriptions", topic="news") == 3
    assert metric("topic_published_total", topic="news") == 1


def test_a_scrape_over_http_has_every_page():
    queues = [brokerd.Queue(name=f"q{number}") for number in range(1000)]
    command = [COMMANDS / "brokerctl", "metrics", "--listen", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as exporter:
        try:
            url = exporter.stderr.readline().split()[-1]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(url, timeout=DEADLINE) as response:
                assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
                metric = Scrape(response.read().decode())
        finally:
            exporter.kill()
    assert len(metric.all("queue_put_total")) == metric("queues") == len(queues)
