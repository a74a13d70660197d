# Policies add up. These give the workers of every further pool what the first model's workers have.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-scheduler-from-pools
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: scheduler }
  ingress:
    - ports: [{ port: 50053 }]
      from:
        - podSelector: { matchLabels: { app.kubernetes.io/component: pool-worker } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-pool-worker
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: pool-worker }
  ingress:
    - ports: [{ port: 50054 }]
      from:
        - podSelector: { matchLabels: { app.kubernetes.io/component: scheduler } }
