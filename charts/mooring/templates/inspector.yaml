{{- if .Values.placement.enabled }}
{{- $name := include "mooring.name" . }}
# The kubectl plugin shows agents a short-lived token of this account, whose name it knows.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mooring-inspector
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-inspector
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
rules:
  - {apiGroups: [local.sdn.cozystack.io], resources: [natnodes/map, natnodes/flows, natnodes/trace], verbs: [get]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-inspector
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-inspector}
subjects:
  - {kind: ServiceAccount, name: mooring-inspector, namespace: {{ .Release.Namespace }}}
---
# What an admin needs, beside the ClusterRole of this name, to look into nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-admin
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [mooring-inspector], verbs: [create]}
  - {apiGroups: [""], resources: [pods, pods/log, pods/proxy], verbs: [get]}
{{- end }}
