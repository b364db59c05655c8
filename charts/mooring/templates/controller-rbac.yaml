{{- $name := printf "%s-controller" (include "mooring.name" .) }}
{{- $ledger := .Values.ledger.enabled }}
{{- $attachments := .Values.attachments.enabled }}
{{- $placement := .Values.placement.enabled }}
{{- $metallb := .Values.provisioners.metallb }}
{{- $cilium := .Values.provisioners.cilium }}
{{- $provisions := or .Values.provisioners.builtIn.enabled $metallb.enabled $cilium.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [get, create, patch]}
  # To check who asks for its metrics.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressclasses, ipaddresses, ipaddressclaims], verbs: [get, list, watch]}
  {{- if or $ledger $attachments }}
  # To notice a schema that would drop fields.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [endpointattachments.local.sdn.cozystack.io, ipaddressclasses.local.sdn.cozystack.io]
    verbs: [get, list, watch]
  {{- end }}
  {{- if or $ledger $provisions $placement $attachments }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  {{- end }}
  {{- if or $ledger $provisions }}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresses, ipaddresses/status, ipaddressclaims/status], verbs: [patch]}
  {{- end }}
  {{- if or $provisions $placement $attachments }}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [gateways], verbs: [list, watch]}
  {{- end }}
  {{- if or $provisions $placement }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [kubeovn.io], resources: [subnets], verbs: [list, watch]}
  - {apiGroups: [metallb.io], resources: [ipaddresspools], verbs: [get, list, watch]}
  - {apiGroups: [cilium.io], resources: [ciliumloadbalancerippools, ciliumnodes], verbs: [list, watch]}
  - {apiGroups: [crd.projectcalico.org], resources: [ippools], verbs: [list, watch]}
  # Whoever renders an attachment, its Service is not served without its filters.
  - {apiGroups: [local.sdn.cozystack.io], resources: [endpointattachments], verbs: [list, watch]}
  {{- end }}
  {{- if $ledger }}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressclasses, ipaddressclaims], verbs: [patch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresses], verbs: [delete]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressallowances], verbs: [get, list, watch, create, patch, delete]}
  {{- end }}
  {{- if .Values.history.enabled }}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresshistories], verbs: [get, create, update]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresshistoryslices], verbs: [get, list, create, update, delete]}
  {{- end }}
  {{- if $provisions }}
  - {apiGroups: [""], resources: [services], verbs: [patch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressclasses/status], verbs: [patch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddresses, ipaddressclaims], verbs: [create]}
  {{- end }}
  {{- if $attachments }}
  - {apiGroups: [""], resources: [services], verbs: [create, patch, delete]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, create, patch]}
  - {apiGroups: [gateway.networking.k8s.io], resources: [httproutes, tlsroutes, tcproutes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [get, list, watch]}
  - {apiGroups: [cozystack.io], resources: [applicationdefinitions], verbs: [list, watch]}
  - {apiGroups: [helm.toolkit.fluxcd.io], resources: [helmreleases], verbs: [get, list, watch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [ipaddressclaims], verbs: [create, patch, delete]}
  # Giving an attachment its owner takes the right to delete it.
  - {apiGroups: [local.sdn.cozystack.io], resources: [endpointattachments], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [endpointattachments/status], verbs: [patch]}
  {{- end }}
  {{- if or $placement $attachments }}
  - {apiGroups: [kubevirt.io], resources: [virtualmachineinstances], verbs: [list, watch]}
  {{- end }}
  {{- if $placement }}
  - {apiGroups: [local.sdn.cozystack.io], resources: [natmaps], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [natconfigs], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [natconfigs/status], verbs: [patch]}
  - {apiGroups: [local.sdn.cozystack.io], resources: [natnodes], verbs: [list, watch]}
  - {apiGroups: [kubeovn.io], resources: [vpc-egress-gateways], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cilium-config], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- $roles := list }}
{{- $parking := dict "group" "" "resource" "services" "verbs" (list "create" "delete") }}
{{- if $metallb.enabled }}
{{- $roles = append $roles (dict "namespace" $metallb.namespace "group" "metallb.io" "resource" "ipaddresspools" "verbs" (list "create" "patch")) }}
{{- $roles = append $roles (set (deepCopy $parking) "namespace" ($metallb.placeholderNamespace | default .Release.Namespace)) }}
{{- end }}
{{- if $cilium.enabled }}
{{- $roles = append $roles (set (deepCopy $parking) "namespace" .Release.Namespace) }}
{{- end }}
{{- range uniq $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-{{ .resource }}
  namespace: {{ .namespace | quote }}
  labels:
    {{- include "mooring.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [{{ quote .group }}], resources: [{{ .resource }}], verbs: {{ toJson .verbs }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-{{ .resource }}
  namespace: {{ .namespace | quote }}
  labels:
    {{- include "mooring.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ .resource }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
