# What an engine's pod needs to use the DaemonSet's sidecar: the node, the group, the variable and the volume.
apiVersion: v1
kind: Pod
metadata:
  name: kvside-client
spec:
  nodeSelector: {kvside/enabled: "true"}
  restartPolicy: Never
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    supplementalGroups: [7070]
  containers:
    - name: client
      image: registry.example/kvside:0.2.0
      command: [sh, -c, kvctl ping --wait 60 && echo hello | kvctl put greeting - && kvctl get greeting]
      env:
        - {name: KVSIDE_DIR, value: /kvside}
      volumeMounts:
        - {name: kvside, mountPath: /kvside}
  volumes:
    - name: kvside
      hostPath: {path: /dev/shm/kvside, type: Directory}
