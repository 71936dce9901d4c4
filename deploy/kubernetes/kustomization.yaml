# A base: set `images` and the model in an overlay. It needs a Secret `detectd` with an `api-key`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: {app.kubernetes.io/name: detectd}
