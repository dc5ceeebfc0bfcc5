apiVersion: v2
name: kvside
description: A sidecar that holds LLM engines' KV cache in shared memory, and moves it between nodes
version: 0.2.0
appVersion: 0.2.0
# Sidecar containers are on by default from this release.
kubeVersion: ">=1.29.0-0"
