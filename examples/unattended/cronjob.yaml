# Starts a run on the executors of deploy/kubernetes/production, which also wake it and send its
# notices. Its namespace needs the label runtally/client=true, and these two objects:
#   kubectl create configmap nightly --from-file=.runtally/workflows/nightly.yaml --from-file=.runtally/config.yaml
#   kubectl create secret generic runtally-client --from-file=token --from-file=ca.crt
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: OnFailure
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: start
              image: registry.example/runtally-services:0.1.0
              workingDir: /project
              args:
                - run
                - nightly
                - --git-url=https://git.example/you/project.git
                - --max-cost=5
                # Each scheduled time has its own Job, so a pod that is retried starts no second run.
                - --idempotency-key=$(JOB_NAME)
                - --detach
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
                - {name: RUNTALLY_EXECUTOR, value: "runtally-executor.runtally:50051"}
                - {name: RUNTALLY_ACCOUNTING, value: "runtally-accounting.runtally:50052"}
                - {name: RUNTALLY_TOKEN_FILE, value: /etc/runtally/token}
                - {name: RUNTALLY_TLS_CA, value: /etc/runtally/ca.crt}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: project, mountPath: /project/.runtally, readOnly: true}
                - {name: client, mountPath: /etc/runtally, readOnly: true}
          volumes:
            - name: project
              configMap:
                name: nightly
                items:
                  - {key: nightly.yaml, path: workflows/nightly.yaml}
                  - {key: config.yaml, path: config.yaml}
            - name: client
              secret: {secretName: runtally-client, defaultMode: 0440}
