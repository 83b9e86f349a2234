apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - serve.yaml
  - collect.yaml
  - follow.yaml
images:
  # Name the image that you have built from the Dockerfile and pushed.
  - name: pagepass
    newName: pagepass
    newTag: 0.1.0
