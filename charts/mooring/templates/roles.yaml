{{- $name := include "mooring.name" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-tenant
  labels: {{ include "mooring.labels" . | fromYaml | merge (dict) (.Values.roles.editLabels | default dict) | toJson }}
rules:
  - apiGroups: [local.sdn.cozystack.io]
    resources: [ipaddressclaims, endpointattachments]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressallowances], verbs: [get, list, watch]}
  # The plugin finds applications, and where an address is served, by their Services.
  - {apiGroups: [""], resources: [services], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-tenant-view
  labels: {{ include "mooring.labels" . | fromYaml | merge (dict) (.Values.roles.viewLabels | default dict) | toJson }}
rules:
  - apiGroups: [local.sdn.cozystack.io]
    resources: [ipaddressclaims, endpointattachments]
    verbs: [get, list, watch]
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressallowances], verbs: [get, list, watch]}
  # The plugin finds applications, and where an address is served, by their Services.
  - {apiGroups: [""], resources: [services], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-admin
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
rules:
  # What `kubectl mooring` reads beside our own kinds.
  - {apiGroups: [""], resources: [services, nodes, pods], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [mooring-controller], verbs: [list]}
  - {apiGroups: [metallb.io], resources: [ipaddresspools], verbs: [list]}
  - {apiGroups: [cilium.io], resources: [ciliumloadbalancerippools, ciliumnodes], verbs: [list]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways], verbs: [list]}
  # What `preflight` and `doctor` read of the neighbours.
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: [list]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: [list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  - {apiGroups: [kubeovn.io], resources: [subnets], verbs: [list]}
  - {apiGroups: [crd.projectcalico.org], resources: [ippools, felixconfigurations], verbs: [list]}
  - apiGroups: [local.sdn.cozystack.io]
    resources: [ipaddressclasses, ipaddresses, ipaddressclaims, endpointattachments]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [local.sdn.cozystack.io]
    resources: [ipaddressallowances, natmaps, natnodes, natconfigs]
    verbs: [get, list, watch]
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresshistories, ipaddresshistoryslices], verbs: [get, list, watch]}
  # For `suspend --vm`.
  - {apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [get]}
  # For `resume --cluster`.
  - {apiGroups: [local.sdn.cozystack.io], resources: [natconfigs], verbs: [patch]}
{{- range .Values.quotas }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
  namespace: {{ required "each of quotas needs a namespace" .namespace | quote }}
  labels:
    {{- include "mooring.labels" $ | nindent 4 }}
spec:
  hard:
    {{- if hasKey . "claims" }}
    count/ipaddressclaims.local.sdn.cozystack.io: {{ quote .claims }}
    {{- end }}
    {{- if hasKey . "attachments" }}
    count/endpointattachments.local.sdn.cozystack.io: {{ quote .attachments }}
    {{- end }}
{{- end }}
