# A client of daemonset.yaml.
# deploy/kubernetes/generate writes this file from the Helm chart.
---
# What an engine's pod needs to use the DaemonSet's sidecar: the node, the group, the variable and the volume.
apiVersion: v1
kind: Pod
metadata:
  name: kvside-client
spec:
  # The variables of a Service named vllm or kvside would be read as settings.
  enableServiceLinks: false
  tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
  nodeSelector: {"kvside/enabled":"true"}
  restartPolicy: Never
  securityContext:
    supplementalGroups: [7070]
  containers:
    - name: client
      image: "registry.example/kvside:0.2.0"
      command:
        - sh
        - -ec
        - |
          kvctl ping --wait 60
          echo hello | kvctl -n kvside-test put greeting -
          kvctl -n kvside-test get greeting
          kvctl -n kvside-test flush
      env:
        - {name: KVSIDE_DIR, value: /kvside}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: kvside, mountPath: /kvside}
  volumes:
    - name: kvside
      hostPath: {path: "/dev/shm/kvside", type: Directory}
