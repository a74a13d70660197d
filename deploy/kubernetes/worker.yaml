# Workers need no Service: each joins the scheduler, which dials back. The autoscaler sets their number.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal-worker
spec:
  progressDeadlineSeconds: 2100
  strategy:
    # With no spare GPU, swap these two.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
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
          image: shoal-worker
          args: [worker]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          envFrom:
            - configMapRef: { name: shoal-settings }
          env:
            - name: SHOAL_CLUSTER_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: cluster-key } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: shoal-keys, key: hf-token, optional: true } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # Through a Service, the address that a worker seems to join from may be its node's.
            - { name: SHOAL_ADVERTISE, value: "$(POD_IP):50054" }
            - { name: SHOAL_WORKER_LISTEN, value: "0.0.0.0:50054" }
            - { name: SHOAL_DEVICE, value: cuda }
            # A draft model is named here, because the shared settings also reach the workers of other models.
            # - { name: SHOAL_DRAFT_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct }
            # - { name: SHOAL_DRAFT_QUANTIZE, value: int8 }
          ports:
            - { name: cluster, containerPort: 50054 }
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "2", memory: 8Gi, nvidia.com/gpu: 1 }
            limits: { nvidia.com/gpu: 1 }
          # The port answers only once the model has been fetched and loaded. This allows 30 minutes.
          startupProbe: { grpc: { port: 50054 }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360 }
          livenessProbe: { grpc: { port: 50054 }, timeoutSeconds: 5 }
          readinessProbe:
            grpc: { port: 50054, service: shoal.v1.WorkerService }
            timeoutSeconds: 5
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      volumes:
        - { name: cache, emptyDir: {} }
        # For NCCL, under tensor parallelism. A container's own /dev/shm has only 64 MB.
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
