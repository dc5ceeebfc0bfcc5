"""Prometheus scrapes two sidecars through a replay, and each query of the dashboard must give what the replay counted.

tools/test-metrics runs this, with the programs on PATH.
"""

import contextlib
import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES = ROOT / "deploy/helm/kvside/files"
RULES, DASHBOARD = FILES / "prometheus-alerts.yml", FILES / "grafana-dashboard.json"
BLOCK, ARENA, DISK = 4096, 16 << 20, 512 << 20
SCRAPE_MS, WINDOW_SECONDS_LEAST = 100, 20
# A rate is extrapolated from the first and last sample in its window, which is out by a scrape or so.
RATE_TOLERANCE = 0.03
SENT, ACKNOWLEDGED = 5, 2
# Text that would end a label, if it were not escaped, and its value in the label.
NAMESPACE, NAMESPACE_LABEL = 'team "a"}\n\\', r"team \"a\"}\n\\"


def run(*words, **options):
    return subprocess.run([str(word) for word in words], check=True, stdout=subprocess.PIPE, **options).stdout


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def get(address, path, **query):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}?{urllib.parse.urlencode(query)}", timeout=30) as reply:
        return reply.read()


def until(what, condition):
    deadline = time.time() + 120
    while time.time() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.05)
    sys.exit(f"gave up waiting for {what}")


def start(stack, *words, **options):
    process = stack.enter_context(subprocess.Popen([str(word) for word in words], **options))
    stack.callback(process.terminate)
    return process


@dataclass
class Node:
    dir: Path
    listen: str
    http: str

    def words(self, *words):
        return ["kvctl", "--dir", self.dir, "-n", NAMESPACE, "--json", *words]

    def kvctl(self, *words):
        return json.loads(run(*self.words(*words)) or "null")

    def keys(self):
        return [row["key"] for row in self.kvctl("ls")["objects"]]


class Prometheus:
    def __init__(self, stack, scratch, nodes):
        self.address, self.nodes = free_address(), nodes
        # As under Kubernetes, each target has a label "namespace" of its own. The sidecar's label wins in the first job.
        # In the second it becomes exported_namespace. The dashboard must show the two as one.
        jobs = [
            {
                "job_name": node.dir.name,
                "honor_labels": node is nodes[0],
                "static_configs": [{"targets": [node.http], "labels": {"namespace": "of-the-pod"}}],
            }
            for node in nodes
        ]
        intervals = {"scrape_interval": f"{SCRAPE_MS}ms", "evaluation_interval": "1s"}
        config = scratch / "prometheus.yml"
        config.write_text(json.dumps({"global": intervals, "rule_files": [str(RULES)], "scrape_configs": jobs}))
        flags = f"--config.file={config}", f"--storage.tsdb.path={scratch}/data", f"--web.listen-address={self.address}"
        start(stack, "prometheus", *flags, "--log.level=error")

    def ask(self, path, **query):
        return json.loads(get(self.address, f"/api/v1/{path}", **query))["data"]

    def catch_up(self):
        """Returns a time that has scrapes of the present state on both sides."""
        moment = time.time() + 1
        query = f"kvside_info and timestamp(kvside_info) > {moment + 1}"
        until("a scrape", lambda: len(self.ask("query", query=query)["result"]) == len(self.nodes))
        return moment


def replay(nodes, seed, requests):
    trace = run("kvctl", "trace", "--seed", seed, "--requests", requests)
    places = [word for node in nodes for word in ("--node", node.dir)]
    return json.loads(run(*nodes[0].words("replay", "-", "--block-size", BLOCK, *places), input=trace))


def work(stack, nodes, prometheus):
    """Returns the window, and for each panel what each of its lines must show: a number, or a range."""
    near, far = nodes
    # A histogram has no series before its first count, so no rate could see that.
    replay(nodes, seed=2, requests=20)
    near.kvctl("queue", "create", "decode")
    for node in nodes:
        node.kvctl("flush")
    began, disk_before = prometheus.catch_up(), far.kvctl("stats")

    counts = replay(nodes, seed=1, requests=2000)
    print("the replay counted", json.dumps(counts))
    until("the writes", lambda: far.kvctl("stats")["disk_backlog"] == 0)
    disk = {
        way: far.kvctl("stats")[f"disk_bytes_{way}"] - disk_before[f"disk_bytes_{way}"] for way in ("read", "written")
    }
    # It also reads for its peer, which the replay cannot see.
    assert 0 <= disk["read"] // BLOCK - counts["disk_hit_blocks"] <= counts["peer_hit_blocks"]
    arrived = counts["stored_blocks"] + counts["peer_hit_blocks"] + disk["read"] // BLOCK
    evicted = arrived - sum(node.kvctl("stats")["objects"] for node in nodes)
    hits = {source: counts[f"{source}_hit_blocks"] for source in ("local", "peer", "disk")}
    assert min(*hits.values(), evicted) > 500, "the replay is too tame"

    near.kvctl("rm", *near.keys()[::2])
    locked, *ticketed = near.keys()[: 1 + SENT]
    sent_from = time.time()
    for key in ticketed:
        near.kvctl("queue", "send", "decode", key)
    sent_by = time.time()
    for _ in range(ACKNOWLEDGED):
        near.kvctl("queue", "recv", "decode", "--", "true")
    holder = near.words("lock", locked, "--", "sh", "-c", "echo; read _")
    start(stack, *holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.readline()
    stats = {node.http: node.kvctl("stats") for node in nodes}
    used = sum(each["objects"] for each in stats.values()) * BLOCK
    pulled_from = {row["address"]: row["bytes_pulled"] for node in nodes for row in node.kvctl("peers")["peers"]}

    ended = max(prometheus.catch_up(), began + WINDOW_SECONDS_LEAST)
    until("the end of the window", lambda: time.time() > ended)
    window = round(ended - began, 3)

    def rates(totals):
        return {line: total / window for line, total in totals.items()}

    def quantiles(names, count):
        # Half of them took the median or longer, one after the other, and a bucket is out by up to twice.
        bounds = {"p50": counts["seconds"] / count * 4, "p99": counts["seconds"] / count * 200}
        return {f"{name} {p}": (1e-7, most) for name in names for p, most in bounds.items()}

    requests, pulled, waiting = counts["requests"], counts["peer_hit_blocks"] * BLOCK, SENT - ACKNOWLEDGED
    one_way = {line: (0.1 * pulled / window, 0.9 * pulled / window) for line in (f"{peer} tcp" for peer in pulled_from)}
    expected = {
        "Hit ratio by source": {
            "memory": counts["local_hit_blocks"] / counts["blocks"],
            "peer": counts["peer_hit_blocks"] / counts["blocks"],
            "disk": counts["disk_hit_blocks"] / counts["blocks"],
            "object_store": counts["object_store_hit_blocks"] / counts["blocks"],
        },
        "Keys": rates({"asked": counts["blocks"], "stored": counts["stored_blocks"], "evicted": evicted}),
        "Throughput": rates(
            {
                "hit in memory": counts["local_hit_blocks"] * BLOCK,
                "stored": counts["bytes_stored"],
                "pulled": pulled,
                "served": pulled,
            }
        ),
        "Arena": {"used": used, "reserved": 0, "retiring": 0, "free": len(nodes) * ARENA - used},
        "Held": {near.http: (1 + waiting) * BLOCK / ARENA, far.http: 0},
        "Fragmentation": {
            http: (each["bytes_free"] - each["bytes_largest_hole"]) / ARENA for http, each in stats.items()
        },
        "Largest namespaces": {NAMESPACE_LABEL: used},
        "Holds": {"leases": 1, "reservations": 0, "tasks": 0, "sessions": 1},
        "Failures": rates(
            {
                "no room": counts["no_room_blocks"],
                "shortfalls": 0,
                "corrupt pulls": counts["corrupt_blocks"],
                "refusals": 0,
            }
        ),
        "Requests": rates({"lock": requests, "reserve": requests, "commit": requests}),
        "Time in the request loop": quantiles(["lock", "reserve", "commit"], requests),
        "Time of tasks": quantiles(["pull"], requests),
        "Pulled by peer and transport": one_way | {"sum": pulled / window},
        "Served by peer and transport": one_way | {"sum": pulled / window},
        "Links that are up": {node.listen: 1 for node in nodes},
        "Tickets": {"decode waiting": waiting, "decode in_flight": 0, "decode passed_on": 0},
        "Oldest ticket": {"decode": (ended - sent_by - 1, ended - sent_from)},
        "Outcomes": rates({"acknowledged": ACKNOWLEDGED, "discarded": 0, "expired": 0, "dropped": 0, "exception": 0}),
        "Disk tier": {"used": (len(far.keys()) * BLOCK, len(far.keys()) * BLOCK * 1.2), "capacity": DISK},
        "Disk throughput": rates(disk),
    }
    return ended, window, expected


def lines_of(panel, prometheus, ended, window):
    """What Grafana would draw at the end of the window, by legend."""
    lines = {}
    for target in panel["targets"]:
        query = target["expr"].replace("$instance", ".+").replace("$__rate_interval", f"{round(window * 1000)}ms")
        for series in prometheus.ask("query", query=query, time=ended)["result"]:
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format_map(series["metric"])
            lines[legend] = float(series["value"][1])
    return lines


def check_dashboard(prometheus, ended, window, expected):
    failures = 0
    panels = {panel["title"]: panel for panel in json.loads(DASHBOARD.read_text())["panels"] if "targets" in panel}
    assert panels.keys() == expected.keys(), panels.keys() ^ expected.keys()
    for title, panel in panels.items():
        lines, wanted = lines_of(panel, prometheus, ended, window), expected[title]
        if "sum" in wanted:
            lines["sum"] = sum(lines.values())
        tolerance = RATE_TOLERANCE if "rate(" in panel["targets"][0]["expr"] else 1e-9
        for line in wanted | lines:
            got, want = lines.get(line, math.nan), wanted.get(line, math.nan)
            ok = want[0] <= got <= want[1] if isinstance(want, tuple) else math.isclose(got, want, rel_tol=tolerance)
            shown = "{:.6g} to {:.6g}".format(*want) if isinstance(want, tuple) else f"{want:.6g}"
            print(f"{'ok' if ok else 'FAILED'} {title}, {line}: {got:.6g}, expected {shown}")
            failures += not ok
    return failures


def metrics_with_a_directory(stack, scratch):
    """Some series are absent without one. This one never answers."""
    silent, http = stack.enter_context(socket.create_server(("127.0.0.1", 0))), free_address()
    flags = "--listen", free_address(), "--http", http, "--directory", f"redis://127.0.0.1:{silent.getsockname()[1]}"
    start(stack, "kvsided", "--dir", scratch / "member", "--size", ARENA, *flags, "--log-level", "error")
    until("a sidecar", lambda: get(http, "/readyz"))
    return get(http, "/metrics")


def check_rules(prometheus, more):
    known = prometheus.ask("label/__name__/values") + re.findall(r"^kvside_\w+", more.decode(), re.MULTILINE)
    for rule in prometheus.ask("rules")["groups"][0]["rules"]:
        assert (rule["health"], rule["state"]) == ("ok", "inactive"), rule
        assert set(re.findall(r"kvside_\w+", rule["query"])) <= set(known), rule
        assert rule["name"] in (ROOT / "tests/metrics/alerts.yml").read_text(), rule
    print("ok the rules name only metrics that exist, and none fires")


def main():
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/metrics/alerts.yml"], check=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        nodes = [Node(scratch / name, free_address(), free_address()) for name in ("near", "far")]
        for node, peer in zip(nodes, reversed(nodes), strict=True):
            flags = "--dir", node.dir, "--listen", node.listen, "--http", node.http, "--peer", peer.listen
            flags += "--spill-rate", "0"  # A replay does not count the tasks of spills.
            flags += ("--disk", scratch / "disk", "--disk-size", DISK) if node is nodes[1] else ()
            start(stack, "kvsided", *flags, "--size", ARENA, "--peer-timeout", 20, "--log-level", "error")
            until("a sidecar", lambda node=node: get(node.http, "/readyz"))
        prometheus = Prometheus(stack, scratch, nodes)
        failures = check_dashboard(prometheus, *work(stack, nodes, prometheus))
        more = metrics_with_a_directory(stack, scratch)
        check_rules(prometheus, more)
        for metrics in more, *(get(node.http, "/metrics") for node in nodes):
            run("promtool", "check", "metrics", input=metrics)
        print("ok promtool accepts the metrics")
    sys.exit(f"{failures} lines of the dashboard disagree" if failures else 0)


if __name__ == "__main__":
    main()
