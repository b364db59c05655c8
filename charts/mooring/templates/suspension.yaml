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
        !(request.kind.kind == 'Binding' && request.name.matches('^(virt-launcher|hp-volume)-')) &&
        !({{ toJson (.Values.placement.kubevirtNamespaces | default list) }}.exists(name,
            request.userInfo.username == 'system:serviceaccount:' + name + ':kubevirt-controller') &&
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
# A pod that is deleted by force leaves the API at once, and runs on for as long as its own grace period says.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mooring.name" . }}-suspended-pods
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: {{ $label }}, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], resources: [pods]}
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: by-force
      expression: "(request.operation == 'DELETE' ? dyn(request).?options : object.?deleteOptions).?gracePeriodSeconds.orValue(1) == 0"
    - name: not-by-kubernetes
      expression: "!request.userInfo.username.matches('^system:(node:|kube-controller-manager$|serviceaccount:kube-system:)')"
  validations:
    - expression: "authorizer.group('').resource('pods').check('delete').allowed()"
      message: an admin has suspended this namespace, so its pods may not be deleted by force
      reason: Forbidden
---
{{ include "mooring.binding" (dict "root" . "name" "suspended-pods" "spec" (dict "validationActions" (list "Deny"))) }}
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
