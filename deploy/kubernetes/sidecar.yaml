# batchloom as a native sidecar (Kubernetes 1.29 or later): it is ready before the app starts, and stops after it.
# The app here is the load tester. Put your own container in its place, in a Job or any other workload.
apiVersion: batch/v1
kind: Job
metadata:
  name: batchloom-sidecar
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # Shared with the app, which goes first.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # Lets an app that runs as another user open the socket and the shared memory.
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: batchloom
          image: registry.example/batchloom:0.1.0
          restartPolicy: Always
          args:
            - serve
            - --listen=unix:/run/batchloom/grpc.sock
            - --shared-memory-dir=/run/batchloom
            # For probes and metrics only. The gRPC API cannot be reached from outside the pod.
            - --http-listen=0.0.0.0:8501
            - --allow-plaintext
            - --num-batch-threads=2 # With no CPU limit, the default is all of the node's cores.
            - --drain-grace-seconds=5
            - --log-format=json
          env:
            - {name: OMP_NUM_THREADS, value: "2"} # The same, for a model's own threads.
          ports:
            - {name: http, containerPort: 8501}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi} # The server sizes its queues from this.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: batchloom, mountPath: /run/batchloom}
      containers:
        - name: app
          image: registry.example/batchloom:0.1.0
          args: [load, --target=unix:/run/batchloom/grpc.sock, "--shape=1,50000", --max-error-rate=0]
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi} # Shared memory is charged to the container that writes it.
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: batchloom, mountPath: /run/batchloom}
      volumes:
        - name: batchloom
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
