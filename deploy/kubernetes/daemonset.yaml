# One sidecar for all the engines of a node. The cache outlives every pod.
# deploy/kubernetes/generate writes this file from the Helm chart.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kvside.default.kvside
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "kvside"
    app.kubernetes.io/component: sidecar
description: Evicting a node's kvside sidecar frees none of its arena, and costs every engine there its cache.
value: 1000000
# A cache is no reason to evict an engine either.
preemptionPolicy: Never
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "kvside"
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "kvside"
    app.kubernetes.io/component: sidecar
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvside
      app.kubernetes.io/instance: "kvside"
      app.kubernetes.io/component: sidecar
  policyTypes: [Ingress]
  ingress:
    # Requests and payload.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvside
              app.kubernetes.io/instance: "kvside"
              app.kubernetes.io/component: sidecar
      ports:
        - {port: 7070}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports:
        - {port: 7090}
---
apiVersion: v1
kind: Service
metadata:
  name: kvside-peers
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "kvside"
    app.kubernetes.io/component: sidecar
spec:
  clusterIP: None
  # A sidecar serves its peers while it drains, and while the engine in its pod is still loading.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "kvside"
    app.kubernetes.io/component: sidecar
  ports:
    - {name: kvside-peers, port: 7070}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "kvside"
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "kvside"
    app.kubernetes.io/component: sidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvside
      app.kubernetes.io/instance: "kvside"
      app.kubernetes.io/component: sidecar
  # No surge: a directory has one sidecar at a time.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvside
        app.kubernetes.io/instance: "kvside"
        app.kubernetes.io/component: sidecar
      annotations: {kubectl.kubernetes.io/default-container: kvside}
    spec:
      # The variables of a Service named vllm or kvside would be read as settings.
      enableServiceLinks: false
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      nodeSelector: {"kvside/enabled":"true"}
      priorityClassName: "kvside.default.kvside"
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        fsGroup: 7070
      initContainers:
        # The kubelet makes the directory for root, and fsGroup does not apply to a hostPath.
        - name: own-directory
          image: "registry.example/kvside:0.2.0"
          command: [chown, "7070:7070", /kvside]
          resources:
            requests: {cpu: 10m}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
      containers:
        - name: kvside
          image: "registry.example/kvside:0.2.0"
          args:
            - --supervise
            - --size=64GiB
            - --group=7070
            - --listen=[$(POD_IP)]:7070
            - --peer=kvside-peers:7070
            - --cluster-key=/etc/kvside-key/cluster.key
            - --transport=curve
            - --http=[$(POD_IP)]:7090
          env:
            - {name: KVSIDE_DIR, value: /kvside}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: kvside-peers, containerPort: 7070}
            - {name: kvside-http, containerPort: 7090}
          resources:
            # The sidecar fills the arena, so all of that counts here, with its records and buffers.
            requests: {cpu: "2", memory: 67712Mi}
            limits:
              memory: 67712Mi
          lifecycle:
            preStop:
              exec:
                # The ping keeps a sidecar that is down from delaying the stop.
                command: [sh, -c, kvctl ping --timeout 2 && kvctl drain --timeout 30]
          securityContext:
            runAsNonRoot: true
            runAsUser: 7070
            runAsGroup: 7070
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
            - {name: kvside-key, mountPath: /etc/kvside-key, readOnly: true}
          # A rollout stops at the first sidecar that does not become ready.
          readinessProbe:
            httpGet: {path: /readyz, port: kvside-http}
            periodSeconds: 5
            timeoutSeconds: 5
          # This path also answers while the arena is filled.
          livenessProbe:
            httpGet: {path: /healthz, port: kvside-http}
            timeoutSeconds: 5
            failureThreshold: 6
      volumes:
        - name: kvside
          hostPath: {path: "/dev/shm/kvside", type: DirectoryOrCreate}
        - name: kvside-key
          secret:
            secretName: "kvside-key"
            defaultMode: 0440
            # Without the Secret the pod still starts, and the sidecar waits for the key.
            optional: true
