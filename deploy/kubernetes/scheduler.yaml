apiVersion: v1
kind: Service
metadata:
  name: shoal-scheduler
spec:
  # Not headless: the address outlasts a restart, so nobody waits for a cached DNS answer to expire.
  selector: { app.kubernetes.io/component: scheduler }
  ports:
    - { name: admin, port: 50052, targetPort: admin }
    - { name: cluster, port: 50053, targetPort: cluster }
---
# A StatefulSet starts no successor until its pod is known to be gone. A Deployment would, on an eviction.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shoal-scheduler
spec:
  replicas: 1
  serviceName: shoal-scheduler
  selector:
    matchLabels: { app.kubernetes.io/component: scheduler }
  template:
    metadata:
      labels: { app.kubernetes.io/component: scheduler }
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
        - name: scheduler
          image: shoal-front
          args: [scheduler]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          envFrom:
            - configMapRef: { name: shoal-settings }
          env:
            - name: SHOAL_CLUSTER_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: cluster-key } }
            - name: SHOAL_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: shoal-keys, key: admin-key } }
            - { name: SHOAL_ADMIN_LISTEN, value: "0.0.0.0:50052" }
            - { name: SHOAL_SCHEDULER_LISTEN, value: "0.0.0.0:50053" }
            - { name: SHOAL_STATE_DIR, value: /state }
          ports:
            - { name: admin, containerPort: 50052 }
            - { name: cluster, containerPort: 50053 }
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          startupProbe: { grpc: { port: 50053 }, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 60 }
          livenessProbe: { grpc: { port: 50053 }, timeoutSeconds: 5 }
          readinessProbe:
            grpc: { port: 50053, service: shoal.v1.SchedulerService }
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - { name: state, mountPath: /state }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
