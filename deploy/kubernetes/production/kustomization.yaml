# TLS, two or more replicas of each service, and a PostgreSQL server of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: runtally
resources:
  - ../base
  - scaling.yaml
patches:
  - path: tls.yaml
images:
  - {name: runtally, newName: registry.example/runtally, newTag: 0.1.0}
  - {name: runtally-services, newName: registry.example/runtally-services, newTag: 0.1.0}
configMapGenerator:
  - name: runtally-settings
    behavior: merge
    literals:
      - RUNTALLY_TLS_CERT=/etc/runtally/tls/tls.crt
      - RUNTALLY_TLS_KEY=/etc/runtally/tls/tls.key
      - RUNTALLY_TLS_CA=/etc/runtally/tls/ca.crt
      # The images that a workflow may choose, beside ours.
      - RUNTALLY_POD_IMAGE=registry.example/toolchains/*
      # For mutual TLS, add RUNTALLY_TLS_CLIENT_CA=/etc/runtally/tls/ca.crt
  - name: runtally-run-settings
    literals:
      - RUNTALLY_TLS_CA=/etc/runtally/tls/ca.crt
      - RUNTALLY_TLS_SERVER_NAME=runtally-executor
  - name: runtally-dashboard
    literals:
      - RUNTALLY_UI_URL=https://runtally.example
