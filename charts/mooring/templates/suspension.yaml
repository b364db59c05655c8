{{- if .Values.placement.enabled }}
{{- $group := "local.sdn.cozystack.io" }}
{{- $label := printf "%s/suspended" $group }}
# A new pod would run for a moment before the nodes learn its IP, and a HelmRelease can make a sub-tenant.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mooring.name" . }}-suspended-tenants
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: {{ $label }}, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods, pods/binding]}
      - {apiGroups: [{{ $group }}], apiVersions: ["*"], operations: [CREATE], resources: [ipaddressclaims, endpointattachments]}
      - {apiGroups: [helm.toolkit.fluxcd.io], apiVersions: ["*"], operations: [CREATE], resources: [helmreleases]}
  matchConditions:
    # A node must still be able to drain. A target's IP is known long before the guest arrives.
    - name: not-a-migration
      expression: >-
        !(request.kind.kind == 'Binding' && request.name.startsWith('virt-launcher-')) &&
        !(request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubevirt-controller$') &&
          !request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':') &&
          object.metadata.?labels[?'kubevirt.io/migrationJobUID'].hasValue())
  validations:
    - expression: "false"
      message: an admin has suspended this namespace, so nothing new may start in it
      messageExpression: >-
        'an admin has suspended this namespace, so nothing new may start in it: ' +
        namespaceObject.metadata.?annotations[?'{{ $group }}/suspension-reason'].orValue('no reason was given')
      reason: Forbidden
---
{{ include "mooring.binding" (dict "root" . "name" "suspended-tenants" "spec" (dict "validationActions" (list "Deny"))) }}
---
# Some platforms let a tenant edit its own Namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mooring.name" . }}-suspensions
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [namespaces, namespaces/status, namespaces/finalize]}
  matchConditions:
    - name: lifts-a-suspension
      expression: >-
        oldObject.metadata.?labels[?'{{ $label }}'].hasValue() && !object.metadata.?labels[?'{{ $label }}'].hasValue() ||
        oldObject.metadata.?annotations.orValue({}).exists(key,
          key.startsWith('suspended-vm.{{ $group }}/') && !(key in object.metadata.?annotations.orValue({})))
  validations:
    - expression: {{ include "mooring.keepsLedger" . | quote }}
      message: only an admin of Mooring may lift a suspension
      reason: Forbidden
---
{{ include "mooring.binding" (dict "root" . "name" "suspensions" "spec" (dict "validationActions" (list "Deny"))) }}
{{- end }}
