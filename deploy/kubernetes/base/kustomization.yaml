# Apply an overlay, not this: it chooses neither TLS nor plaintext, so its servers refuse to start.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: runtally
resources:
  - namespace.yaml
  - accounting.yaml
  - executor.yaml
  - runs.yaml
  - dashboard.yaml
  - retention.yaml
  - network.yaml
labels:
  - pairs: {app.kubernetes.io/part-of: runtally}
    includeTemplates: true
configMapGenerator:
  - name: runtally-settings
    literals:
      - RUNTALLY_LOG_LEVEL=info
      - RUNTALLY_ACCEPTED_TOKENS_FILE=/etc/runtally/tokens/accepted
  - name: runtally-prices
    files: [prices.yaml]
    options: {disableNameSuffixHash: true}
