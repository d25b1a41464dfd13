# Each run's pod is made from this. The executor adds the arguments, a token and the run's own
# folders of the volume `data`, and puts the run's team in place of `.team` in a name.
apiVersion: v1
kind: PodTemplate
metadata:
  name: runtally-run
template:
  metadata:
    labels: {app.kubernetes.io/name: runtally-run, app.kubernetes.io/part-of: runtally}
  spec:
    automountServiceAccountToken: false
    # An agent stops before its next request. A script gets this long, less 10 seconds.
    terminationGracePeriodSeconds: 120
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      runAsGroup: 10001
      fsGroup: 10001
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: nodes
        image: runtally
        envFrom:
          - configMapRef: {name: runtally-run-settings}
          # Provider keys, and whatever else the team's nodes should find in their environment.
          - secretRef: {name: runtally-providers.team, optional: true}
        resources:
          # Each agent in flight is a process of 150 MB or more, beside what its tools use.
          requests: {cpu: 250m, memory: 512Mi}
          limits: {memory: 4Gi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: git, mountPath: /etc/runtally/git, readOnly: true}
          - {name: tmp, mountPath: /tmp}
          - {name: home, mountPath: /home/runtally}
    volumes:
      - name: git
        secret: {secretName: runtally-git.team, optional: true, defaultMode: 0440}
      - {name: tmp, emptyDir: {}}
      - {name: home, emptyDir: {}}
      - name: data
        persistentVolumeClaim: {claimName: runtally-workspaces}
---
# The most that a workflow's `container.resources` may ask for.
apiVersion: v1
kind: LimitRange
metadata:
  name: runtally
spec:
  limits:
    - type: Container
      max: {memory: 16Gi}
      defaultRequest: {memory: 128Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: runtally-executor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: runtally-executor
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [runtally-run], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  # For each pod's token.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # To say why a pod has not started, or why it ended.
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: runtally-executor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: runtally-executor}
subjects:
  - {kind: ServiceAccount, name: runtally-executor}
