# Two engines, each with a sidecar of its own. The cache lasts as long as the pod.
# deploy/kubernetes/generate writes this file from the Helm chart.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "engine"
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvside
      app.kubernetes.io/instance: "engine"
      app.kubernetes.io/component: sidecar
  policyTypes: [Ingress]
  ingress:
    # Requests and payload.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvside
              app.kubernetes.io/instance: "engine"
              app.kubernetes.io/component: sidecar
      ports:
        - {port: 7070}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports:
        - {port: 7090}
    # The engine, for everyone.
    - ports:
        - {port: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: "engine"
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
spec:
  selector:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: engine-peers
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
spec:
  clusterIP: None
  # A sidecar serves its peers while it drains, and while the engine in its pod is still loading.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
  ports:
    - {name: kvside-peers, port: 7070}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "engine"
  labels:
    app.kubernetes.io/name: kvside
    app.kubernetes.io/instance: "engine"
    app.kubernetes.io/component: sidecar
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: kvside
      app.kubernetes.io/instance: "engine"
      app.kubernetes.io/component: sidecar
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvside
        app.kubernetes.io/instance: "engine"
        app.kubernetes.io/component: sidecar
    spec:
      # The variables of a Service named vllm or kvside would be read as settings.
      enableServiceLinks: false
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        # Every container joins this group, which may use the cache.
        fsGroup: 7070
        fsGroupChangePolicy: OnRootMismatch
      initContainers:
        - name: kvside
          image: "registry.example/kvside:0.2.0"
          args:
            - --supervise
            - --size=16GiB
            - --group=7070
            - --listen=[$(POD_IP)]:7070
            - --peer=engine-peers:7070
            - --cluster-key=/etc/kvside-key/cluster.key
            - --transport=curve
            - --http=[$(POD_IP)]:7090
          env:
            - {name: KVSIDE_DIR, value: /kvside/cache}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: kvside-peers, containerPort: 7070}
            - {name: kvside-http, containerPort: 7090}
          resources:
            # The sidecar fills the arena, so all of that counts here, with its records and buffers.
            requests: {cpu: "2", memory: 18464Mi}
            limits:
              memory: 18464Mi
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
          # The sidecar starts before the engine, and stops after it. It has no probe: a failed one would keep the engine
          # from starting or take it out of the Service, though the engine can serve without a cache.
          restartPolicy: Always
      containers:
        - name: engine
          image: "registry.example/vllm-kvside:0.2.0"
          command:
            - vllm
            - serve
            - "HuggingFaceTB/SmolLM2-135M-Instruct"
            - --port=8000
            - --kv-transfer-config
            - '{"kv_connector": "kvside", "kv_role": "kv_both"}'
          env:
            - {name: KVSIDE_DIR, value: /kvside/cache}
            # The image need not know the user. Engines keep their downloads and compiled kernels at home.
            - {name: USER, value: engine}
            - {name: HOME, value: /home/engine}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kvside, mountPath: /kvside}
            - {name: engine-home, mountPath: /home/engine}
            - {name: engine-shm, mountPath: /dev/shm}
      volumes:
        - name: kvside
          emptyDir: {medium: Memory, sizeLimit: 18464Mi}
        - name: kvside-key
          secret:
            secretName: "kvside-key"
            defaultMode: 0440
            # Without the Secret the pod still starts, and the sidecar waits for the key.
            optional: true
        - name: engine-home
          emptyDir: {}
        # A container's own has 64 MiB, which is too little for an engine's workers.
        - name: engine-shm
          emptyDir: {medium: Memory}
