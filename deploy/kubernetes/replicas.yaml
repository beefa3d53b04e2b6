# Shared replicas. Clients use the target dns:///batchloom.NAMESPACE.svc.cluster.local:8500 and balance for themselves.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchloom
data:
  # Batching settings, queues and ops go here, where SIGHUP can apply a change without a restart.
  batchloom.toml: |
    num_batch_threads = 2 # With no CPU limit, the default is all of the node's cores.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchloom
spec:
  # Longer than cluster DNS keeps an answer, so that a rollout never leaves a client with only stale addresses.
  minReadySeconds: 35
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: batchloom}
  template:
    metadata:
      labels: {app.kubernetes.io/name: batchloom}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8501"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # Longer than the drain's delay and grace together.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: batchloom}
      containers:
        - name: batchloom
          image: registry.example/batchloom:0.1.0
          args:
            - serve
            - --config=/etc/batchloom/batchloom.toml
            - --listen=0.0.0.0:8500
            - --http-listen=0.0.0.0:8501
            - --allow-plaintext
            - --max-connection-age-seconds=60
            - --drain-delay-seconds=5
            - --drain-grace-seconds=20
            - --log-format=json
          env:
            - {name: OMP_NUM_THREADS, value: "2"} # For a model's own threads, which would also count the node's cores.
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          # Over HTTP, since the kubelet's gRPC probe has no TLS.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi} # The server sizes its queues from this.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/batchloom, readOnly: true} # A subPath would never be updated.
      volumes:
        - name: config
          configMap: {name: batchloom}
---
apiVersion: v1
kind: Service
metadata:
  name: batchloom
spec:
  clusterIP: None # A cluster IP would pin each client's connection to one replica.
  selector: {app.kubernetes.io/name: batchloom}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchloom
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchloom}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Of a request of one core, because small requests fill the one event loop before they fill the workers.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60 # A new replica has its share of the streams only after one connection age.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchloom
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: batchloom}
---
# The replicas take plaintext from whoever reaches them, so only pods that carry this label may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchloom
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: batchloom}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {batchloom-client: "true"}
      ports: [{port: grpc}]
    - ports: [{port: http}]
