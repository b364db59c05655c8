image:
  repository: mooring
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Such as [{name: my-registry}].
  pullSecrets: []
  # What the image is built for. No pod is scheduled on other nodes.
  architectures: [amd64]

# How nodes translate packets: auto, ebpf or nftables. `auto` takes eBPF wherever
# it is safe, and `kubectl get natnodes` shows the choice.
datapath: auto

# Public ranges that have an interface and a gateway of their own, such as
#   - {cidr: 203.0.113.0/24, interface: eth1, gateway: 203.0.113.1}
uplinks: []

agent:
  # The most public addresses that one node serves.
  maxAddresses: 16384
  # How many flows one node's workloads have as their fair shares, together.
  maxFlows: 262144
  # Repeat every L2 announcement this often, in seconds. 0 announces only on a change.
  announceEvery: 0
  # The TLS port on each node's own address, for Prometheus, the kubectl plugin and other agents.
  port: 9733
  # The port on each node's loopback that answers the kubelet's probes.
  probePort: 9734
  # Remove the taint local.sdn.cozystack.io/agent-not-ready from each node once it is in sync.
  removeStartupTaint: false
  # How many agents an upgrade replaces at once.
  maxUnavailable: 10%
  # There is no limit, since the eBPF maps count as the agent's memory and grow with a node's CPUs.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # Where SELinux is enforced, the default type may write neither the bpffs nor /run/mooring.
  seLinuxOptions: {type: spc_t, level: s0}
  # Have Cilium's host firewall, if Cilium is installed, close `port` to clients outside the cluster.
  ciliumHostPolicy: false

controller:
  # One leads, and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []

# Binds claims to addresses. Switch it off to keep another address controller.
ledger:
  enabled: true

# Records who holds each address, for `kubectl mooring history`.
history:
  enabled: true
  # How long a record is kept after it ends.
  retentionDays: 90

provisioners:
  # Serves classes of mooring.drivers.local.sdn.cozystack.io.
  builtIn:
    enabled: true
  # Serves classes of metallb.drivers.local.sdn.cozystack.io, in place of metallb-iad.
  metallb:
    enabled: false
    # Where MetalLB's pools are.
    namespace: metallb-system
    # Where idle addresses are parked. Empty means the release's namespace.
    placeholderNamespace: ""
    # MetalLB's own --lb-class, if it has one.
    loadBalancerClass: ""
  # Serves classes of cilium.drivers.local.sdn.cozystack.io, from the pools of Cilium's LB IPAM.
  cilium:
    enabled: false

autoClaim:
  # Take the namespace's oldest idle claim of the class before making one.
  reuseIdleClaims: false

# Turns EndpointAttachments into claims and Services.
attachments:
  enabled: true
  allocateLoadBalancerNodePorts: false
  # The annotations of external-dns that an attachment's Service gets from it. A tenant can then ask for any name
  # that your external-dns manages. Such as [external-dns.alpha.kubernetes.io/hostname, external-dns.alpha.kubernetes.io/ttl].
  dnsAnnotations: []
  # An application of each kind is published only while this value of its HelmRelease is true.
  # Where its chart has no such value, as up to Cozystack 1.6.2, it is never published.
  guards:
    - {kind: Postgres, requireValue: tls.required}
    - {kind: Redis, requireValue: tls.enabled}

# Turns Services into NATMaps, and runs the agents that program them.
placement:
  enabled: true
  # Services are ours when their label service.kubernetes.io/service-proxy-name has this value.
  serviceProxyName: cozy-proxy
  # Pod, Service and node CIDRs that Nodes, ServiceCIDRs, Kube-OVN, Calico and Cilium do not show.
  internalRanges: []
  # Where a Service's address may lie if it is not reserved. Empty means anywhere.
  foreignRanges: []
  # Where Cilium's agents may run. Its settings are believed only there, so tenants must not write to these.
  ciliumNamespaces: [kube-system, cilium, cozy-cilium]
  # Where KubeVirt's controller may run. It may still migrate a suspended tenant's VMs, so tenants must not write to these.
  kubevirtNamespaces: [kubevirt, cozy-kubevirt]

# Tenants can never name a class's address by value.
admissionPolicy:
  # Keeps them from naming any other address too.
  enabled: false
  # What `enabled` does to such a write, and where. Or [Warn, Audit].
  validationActions: [Deny]
  namespaceSelector: {}
  # Who may name any address. Never list a controller that applies what tenants write, such as Flux.
  allowedUsernames: []
  allowedGroups: ["system:masters", "kubeadm:cluster-admins"]

roles:
  # The labels that aggregate the two tenant roles into other ClusterRoles.
  editLabels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
  viewLabels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"

# ResourceQuotas for namespaces that exist, such as
#   - {namespace: tenant-a, claims: 4, attachments: 16}
quotas: []

monitoring:
  # The ServiceAccounts that may read metrics, such as
  #   - {namespace: monitoring, name: prometheus}
  scrapers: []
  # This and `rules` need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    # Where the scraper's pod mounts a token for the audience `mooring`.
    tokenFile: /var/run/secrets/mooring/token
    # In place of that, for a scraper that can mount nothing: a Secret in the release's namespace
    # whose key `token` holds such a token of the ServiceAccount mooring-scraper.
    tokenSecret: ""
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap, for Grafana's sidecar to find.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# Has every node remove Mooring's datapath in place of running the agent. All public addresses stop working.
cleanup: false
