# Nothing gets in or out but what these policies name.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-default
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: runtally}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-servers
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [runtally-accounting, runtally-executor]
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {runtally/client: "true"}
      ports: [{port: grpc}, {port: otlp-http}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-dashboard}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {runtally/monitoring: "true"}
      ports: [{port: status}]
  egress:
    # PostgreSQL, wherever it is.
    - ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-accounting
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-accounting}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-executor}
      ports: [{port: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-executor
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-executor}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-retention}
      ports: [{port: grpc}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-run}
      ports: [{port: runs}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-accounting}
      ports: [{port: 50052}]
    # The API server, wherever it is. Narrow this to its addresses, which
    # `kubectl get endpointslice kubernetes --namespace default` shows.
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
      ports: [{port: 443}, {port: 6443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-run
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-run}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-executor}
      ports: [{port: 50053}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-internet
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [runtally-executor, runtally-run]
  policyTypes: [Egress]
  egress:
    # Model APIs, git hosts, package registries and webhooks, but no private or link-local address.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}, {port: 22}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-dashboard
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-dashboard}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {runtally/client: "true"}
      ports: [{port: web}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: runtally}
      ports: [{port: 50051}, {port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runtally-retention
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runtally-retention}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runtally-executor}
      ports: [{port: 50051}]
