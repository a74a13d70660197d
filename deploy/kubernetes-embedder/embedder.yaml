# One more pool: its workers, its autoscaler and its disruption budget. The tokenizers learn of it by themselves.
# Its pods are not labelled as the component `worker`, or the chat model's autoscaler and budget would select them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal-embedder
spec:
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/component: pool-worker, shoal-pool: embed }
  template:
    metadata:
      labels: { app.kubernetes.io/component: pool-worker, shoal-pool: embed }
    spec:
      terminationGracePeriodSeconds: 150
      # Kubernetes would add variables such as SHOAL_SCHEDULER_PORT, among those that Shoal reads as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: shoal-cpu-worker
          args: [worker]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          envFrom:
            - configMapRef: { name: shoal-settings }
          env:
            # These two override the shared settings. Callers give the pool's name as their model.
            - { name: SHOAL_MODEL, value: sentence-transformers/all-MiniLM-L6-v2 }
            - { name: SHOAL_POOL, value: embed }
            - name: SHOAL_CLUSTER_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: cluster-key } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: shoal-keys, key: hf-token, optional: true } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # Through a Service, the address that a worker seems to join from may be its node's.
            - { name: SHOAL_ADVERTISE, value: "$(POD_IP):50054" }
            - { name: SHOAL_WORKER_LISTEN, value: "0.0.0.0:50054" }
            - { name: SHOAL_DEVICE, value: cpu }
            - { name: SHOAL_THREADS, value: "4" } # As many as the cores that it requests.
          ports:
            - { name: cluster, containerPort: 50054 }
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "4", memory: 2Gi }
          # The port answers only once the model has been fetched and loaded. This allows 30 minutes.
          startupProbe: { grpc: { port: 50054 }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360 }
          livenessProbe: { grpc: { port: 50054 }, timeoutSeconds: 5 }
          readinessProbe:
            grpc: { port: 50054, service: shoal.v1.WorkerService }
            timeoutSeconds: 5
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: cache, emptyDir: {} }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shoal-embedder
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shoal-embedder }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Object
      object:
        describedObject: { apiVersion: v1, kind: Pod, name: shoal-scheduler-0 }
        metric:
          name: shoal_requests_open
          selector:
            matchLabels: { model: embed }
        target: { type: AverageValue, averageValue: "16" } # For each worker.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal-embedder
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: pool-worker, shoal-pool: embed }
