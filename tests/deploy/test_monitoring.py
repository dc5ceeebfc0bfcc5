"""The chart's PodMonitor, alerts and dashboard, with a real Prometheus that finds the pods through Kubernetes.

No Prometheus Operator runs here, so scrape_config() does its part.
"""

import json

from cluster import ENGINE_IMAGE
from commands import eventually


def add_the_operators_kinds(cluster):
    for kind in ("PodMonitor", "PrometheusRule"):
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
            },
        }
        cluster.kubectl("apply", "--filename=-", stdin=json.dumps(definition))
        eventually(lambda plural=plural: cluster.get(plural))


def scrape_config(monitor):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint.keys() <= {"port", "honorLabels"}
    wanted = {"pod_container_port_name": endpoint["port"]}
    for name, value in monitor["spec"]["selector"]["matchLabels"].items():
        wanted["pod_label_" + name.replace(".", "_").replace("/", "_")] = value
    copied = {"namespace": "namespace", "pod_name": "pod", "pod_container_name": "container"}
    rules = [{"source_labels": [f"__meta_kubernetes_{key}"], "action": "keep", "regex": wanted[key]} for key in wanted]
    rules += [{"source_labels": [f"__meta_kubernetes_{key}"], "target_label": copied[key]} for key in copied]
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": "/root/.kube/config"}],
        "relabel_configs": rules,
    }


def test_the_metrics_keep_their_labels_and_a_sidecar_that_never_started_raises_an_alert(cluster):
    add_the_operators_kinds(cluster)
    cluster.install("well", {"monitoring": {"podMonitor": True, "alerts": True, "dashboard": True}})
    (well,) = cluster.pods()
    well.sidecar("kvctl", "-n", "llama", "put", "chunk", "-", stdin="x" * 4096)
    engine = {"image": ENGINE_IMAGE, "model": "none", "replicas": 1, "resources": {"limits": {"memory": "1Gi"}}}
    values = {"layout": "in-pod", "engine": engine, "settings": {"eviction": "none"}}
    cluster.install("ill", values | {"monitoring": {"podMonitor": True}})
    (ill,) = cluster.pods("app.kubernetes.io/instance=ill")

    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["/run/rules.yml"],
        "scrape_configs": [scrape_config(monitor) for monitor in cluster.get("podmonitors")["items"]],
    }
    cluster.machine.write("/run/rules.yml", json.dumps(cluster.get("prometheusrule", "well")["spec"]))
    cluster.machine.write("/run/prometheus.yml", json.dumps(config))
    cluster.machine.start("prometheus", "--config.file=/run/prometheus.yml", "--web.listen-address=127.0.0.1:9090")

    def ask(query):
        reply = cluster.fetch("http://127.0.0.1:9090/api/v1/query", "--data-urlencode", f"query={query}")
        return [(series["metric"], series["value"][1]) for series in json.loads(reply)["data"]["result"]]

    assert eventually(lambda: ask("sum by (namespace) (kvside_objects)")) == [({"namespace": cluster.namespace}, "1")]
    assert ask("sum by (namespace) (kvside_namespace_bytes)") == [({"namespace": "llama"}, "4096")]
    (dashboard,) = cluster.get("configmaps", "--selector=grafana_dashboard=1")["items"]
    panels = {panel["title"]: panel for panel in json.loads(dashboard["data"]["kvside.json"])["panels"]}
    query = panels["Largest namespaces"]["targets"][0]["expr"].replace("$instance", ".+")
    assert ask(query) == [({"namespace": "llama"}, "4096")]
    alerts = eventually(lambda: ask("count by (alertname, pod) (ALERTS)"))
    assert alerts == [({"alertname": "KvsideDown", "pod": ill.name}, "1")]
