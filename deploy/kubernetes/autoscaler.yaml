# Scales on running plus waiting requests, since the queue alone is empty at every size that is large enough.
# A metrics adapter makes shoal_requests_open of the scheduler's two gauges; docs/deployment.md has the rule.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shoal-worker
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shoal-worker }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Object
      object:
        describedObject: { apiVersion: v1, kind: Pod, name: shoal-scheduler-0 }
        metric: { name: shoal_requests_open }
        target: { type: AverageValue, averageValue: "32" } # For each worker.
  behavior:
    # A worker takes minutes to start, and takes its prefix cache with it when it goes.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 180 }
