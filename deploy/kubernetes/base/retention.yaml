# Totals are kept for good, and so is every run that can still be resumed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: runtally-retention
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {app.kubernetes.io/name: runtally-retention}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: client
              image: runtally-services
              command: [tini, -g, --, sh, -c]
              # Each of the two runs even if the other fails.
              args:
                - |
                  runtally clean --older-than "$WORKSPACE_DAYS"; cleaned=$?
                  runtally prune --older-than "$OUTPUT_DAYS" && exit $cleaned
              envFrom:
                - configMapRef: {name: runtally-settings}
              env:
                - {name: WORKSPACE_DAYS, value: "7"}
                - {name: OUTPUT_DAYS, value: "90"}
                - {name: RUNTALLY_EXECUTOR, value: "runtally-executor:50051"}
                - name: RUNTALLY_TOKEN
                  valueFrom:
                    secretKeyRef: {name: runtally-tokens, key: retention}
              resources:
                requests: {cpu: 100m, memory: 128Mi}
                limits: {memory: 512Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
