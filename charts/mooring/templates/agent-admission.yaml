{{- if .Values.placement.enabled }}
{{- $agent := printf "%s-agent" (include "mooring.name" .) }}
# RBAC cannot tell one node's agent from another's. A token bound to a pod names the pod's node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $agent }}-own-node
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [local.sdn.cozystack.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [natmaps/status, natnodes, natnodes/status]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: is-an-agent
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $agent | quote }}
  variables:
    - name: caller
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - name: node
      expression: "request.kind.kind == 'NATMap' ? dyn(oldObject).spec.nodeName : object.metadata.name"
  validations:
    - expression: variables.node in variables.caller
      message: an agent may write only its own node's objects, with a token bound to its pod
      reason: Forbidden
---
{{ include "mooring.binding" (dict "root" . "name" "agent-own-node" "spec" (dict "validationActions" (list "Deny"))) }}
{{- end }}
