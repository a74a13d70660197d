# Only the tokenizers are open to every pod. Traffic that leaves, such as to the model hub, is not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-tokenizer
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: tokenizer }
  ingress:
    - ports: [{ port: 50051 }, { port: 8000 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-scheduler
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: scheduler }
  ingress:
    - ports: [{ port: 50053 }]
      from:
        - podSelector: { matchLabels: { app.kubernetes.io/component: tokenizer } }
        - podSelector: { matchLabels: { app.kubernetes.io/component: worker } }
    - ports: [{ port: 50052 }]
      from:
        - namespaceSelector: { matchLabels: { shoal-admin: "true" } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-worker
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: worker }
  ingress:
    - ports: [{ port: 50054 }]
      from:
        - podSelector: { matchLabels: { app.kubernetes.io/component: scheduler } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shoal-metrics
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: shoal }
  ingress:
    - ports: [{ port: 9464 }]
      from:
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }
