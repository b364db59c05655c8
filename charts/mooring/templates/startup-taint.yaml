{{- if and .Values.placement.enabled .Values.agent.removeStartupTaint }}
{{- $agent := printf "%s-agent" (include "mooring.name" .) }}
{{- $name := printf "%s-startup-taint" $agent }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $agent }}, namespace: {{ .Release.Namespace }}}
---
# RBAC can grant only the whole of every Node. This narrows it to one taint of the agent's own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-an-agent
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $agent | quote }}
  validations:
    - message: an agent may only remove the startup taint of its own node
      reason: Forbidden
      expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
        && object.spec.?taints.orValue([]) ==
          oldObject.spec.?taints.orValue([]).filter(it, it.key != 'local.sdn.cozystack.io/agent-not-ready')
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        && object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
        {{- end }}
        {{- range list "unschedulable" "podCIDR" "podCIDRs" "providerID" }}
        && object.spec.?{{ . }} == oldObject.spec.?{{ . }}
        {{- end }}
---
{{ include "mooring.binding" (dict "root" . "name" "agent-startup-taint" "spec" (dict "validationActions" (list "Deny"))) }}
{{- end }}
