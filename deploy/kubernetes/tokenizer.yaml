apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  selector: { app.kubernetes.io/component: tokenizer }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal-tokenizer
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/component: tokenizer }
  template:
    metadata:
      labels: { app.kubernetes.io/component: tokenizer }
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
        - name: tokenizer
          image: shoal-front
          args: [tokenizer]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          envFrom:
            - configMapRef: { name: shoal-settings }
          env:
            - name: SHOAL_CLUSTER_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: cluster-key } }
            - name: SHOAL_API_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: api-key } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: shoal-keys, key: hf-token, optional: true } }
            - { name: SHOAL_LISTEN, value: "0.0.0.0:50051" }
            - { name: SHOAL_HTTP_LISTEN, value: "0.0.0.0:8000" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          startupProbe: { grpc: { port: 50051 }, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150 }
          livenessProbe: { grpc: { port: 50051 }, timeoutSeconds: 5 }
          readinessProbe:
            grpc: { port: 50051, service: shoal.v1.InferenceService }
            periodSeconds: 2
            timeoutSeconds: 5
          # A draining tokenizer refuses new requests, so it waits until the Service has stopped sending them.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: cache, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shoal-tokenizer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: tokenizer }
