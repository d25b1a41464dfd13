# For a one-node cluster: one replica of each service, in plaintext, with PostgreSQL included.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: runtally
resources:
  - ../base
  - postgres.yaml
patches:
  - path: one-node.yaml
images:
  - {name: runtally, newTag: dev}
  - {name: runtally-services, newTag: dev}
configMapGenerator:
  - name: runtally-settings
    behavior: merge
    literals:
      - RUNTALLY_ALLOW_PLAINTEXT=1
  - name: runtally-run-settings
    literals:
      - RUNTALLY_ALLOW_PLAINTEXT=1
  - name: runtally-dashboard
    literals:
      - RUNTALLY_UI_URL=http://runtally.localhost:50080
