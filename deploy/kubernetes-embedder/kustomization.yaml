# The cell of ../kubernetes, with an embedder beside its chat model. See docs/several-models.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shoal

resources:
  - ../kubernetes
  - embedder.yaml
  - network-policy.yaml

labels:
  - pairs: { app.kubernetes.io/name: shoal }
    includeSelectors: true

images:
  - { name: shoal-cpu-worker, newName: registry.example.com/shoal-worker, newTag: 0.2.0 }

# The chat model's workers must not scale on the embedder's requests. Their own pool cannot be selected,
# because it is named after the model, and a selector's value may hold no slash.
patches:
  - target: { kind: HorizontalPodAutoscaler, name: shoal-worker }
    patch: |
      - op: add
        path: /spec/metrics/0/object/metric/selector
        value:
          matchExpressions:
            - { key: model, operator: NotIn, values: [embed] }
