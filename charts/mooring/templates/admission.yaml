{{- /* A policy and its binding. A write that leaves the fenced fields as they are always passes, as
does one that gives them a value in .harmless, where "" stands for none. */}}
{{- define "mooring.fence" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mooring.name" .root }}-{{ .name }}
  labels:
    {{- include "mooring.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [{{ .resource }}]}
  matchConditions:
    - name: not-exempt
      expression: {{ printf "!(%s)" .exempt | quote }}
  validations:
    {{- range $label, $path := .fenced }}
    {{- $passes := printf "object%s == (oldObject == null ? optional.none() : oldObject%s)" $path $path }}
    {{- with $.harmless }}
    {{- $passes = printf "%s || object%s.orValue('') in %s" $passes $path (toJson .) }}
    {{- end }}
    - expression: {{ quote $passes }}
      message: {{ printf "%s is not yours to set, change or remove: %s" $label $.fix | quote }}
      reason: Forbidden
    {{- end }}
---
{{ include "mooring.binding" (dict "root" .root "name" .name "spec" (dict
  "validationActions" .validationActions
  "matchResources" (dict "namespaceSelector" (.namespaceSelector | default dict)))) }}
{{- end }}

{{- $group := "local.sdn.cozystack.io" }}
{{- $annotation := ".metadata.?annotations[?'%s']" }}

{{- if .Values.ledger.enabled }}
{{- /* Another's provisioner acts on this annotation alone, so it is what enforces allowances. Ours check them. */}}
{{- $harmless := list "" }}
{{- range $value, $prefix := dict "builtIn" "mooring" "metallb" "metallb" "cilium" "cilium" }}
{{- if (get $.Values.provisioners $value).enabled }}
{{- $harmless = append $harmless (printf "%s.drivers.%s" $prefix $group) }}
{{- end }}
{{- end }}
{{- $key := printf "%s/provisioner" $group }}
{{- include "mooring.fence" (dict
  "root" . "name" "claim-provisioner" "group" $group "resource" "ipaddressclaims"
  "exempt" (include "mooring.keepsLedger" .)
  "fenced" (dict $key (printf $annotation $key)) "harmless" $harmless
  "fix" "leave it to the controller"
  "validationActions" (list "Deny")) }}
{{- include "mooring.fence" (dict
  "root" . "name" "claim-choice" "group" $group "resource" "ipaddressclaims"
  "exempt" (printf "%s || %s" (include "mooring.isAllowed" .) (include "mooring.keepsLedger" .))
  "fenced" (dict "spec.addressName" ".?spec.?addressName") "harmless" (list "")
  "fix" "leave it out, or ask an admin"
  "validationActions" (list "Deny")) }}
{{- end }}

{{- if .Values.attachments.enabled }}
---
# Such an attachment skips the check of an application's lineage, so it could publish any pod of its namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "mooring.name" . }}-plain-references
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ $group }}], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [endpointattachments]}
  matchConditions:
    - name: changes-a-plain-reference
      # By the group, since `endpoint: null` counts as present here and as absent everywhere else.
      expression: "object.spec.applicationRef.group in ['', 'kubevirt.io'] && (oldObject == null || oldObject.spec != object.spec)"
  validations:
    - expression: authorizer.group('').resource('services').namespace(request.namespace).check('create').allowed()
      message: >-
        only those who may create Services in this namespace may attach a VirtualMachine, Pod or Service:
        name an application and its endpoint, or ask an admin
      reason: Forbidden
---
{{ include "mooring.binding" (dict "root" . "name" "plain-references" "spec" (dict "validationActions" (list "Deny"))) }}
{{- /* Some platforms let a tenant make or edit its own Namespace. */}}
{{- $granted := dict }}
{{- range list (printf "%s/domains" $group) (printf "%s/gateway" $group) }}
{{- $_ := set $granted . (printf $annotation .) }}
{{- end }}
{{- range list "namespace.cozystack.io/host" "namespace.cozystack.io/gateway" }}
{{- $_ := set $granted . (printf ".metadata.?labels[?'%s']" .) }}
{{- end }}
{{- include "mooring.fence" (dict
  "root" . "name" "domains" "group" "" "resource" "namespaces, namespaces/status, namespaces/finalize"
  "exempt" "authorizer.group('').resource('namespaces').check('patch').allowed()"
  "fenced" $granted
  "fix" "ask an admin for a domain or a Gateway"
  "validationActions" (list "Deny")) }}
{{- end }}

{{- with .Values.admissionPolicy }}
{{- if .enabled }}
{{- $exempt := include "mooring.isAllowed" $ }}
{{- $keys := list (printf "metallb.drivers.%s/pinned" $group)
  "lbipam.cilium.io/ips" "lbipam.cilium.io/sharing-key" "io.cilium/lb-ipam-ips" "io.cilium/lb-ipam-sharing-key" }}
{{- range $prefix := list "metallb.io" "metallb.universe.tf" }}
{{- range list "loadBalancerIPs" "address-pool" "allow-shared-ip" }}
{{- $keys = append $keys (printf "%s/%s" $prefix .) }}
{{- end }}
{{- end }}
{{- /* Gateway controllers copy spec.infrastructure to their Service, and some the Gateway's own metadata. */}}
{{- $onBoth := dict }}
{{- $onGateways := dict "spec.addresses" ".?spec.?addresses.optFlatMap(list, optional.ofNonZeroValue(list))" }}
{{- range $field, $keys := dict "annotations" $keys "labels" (list (printf "cilium.drivers.%s/pinned" $group)) }}
{{- range $keys }}
{{- $_ := set $onBoth . (printf ".metadata.?%s[?'%s']" $field .) }}
{{- $_ := set $onGateways (printf "%s in spec.infrastructure" .) (printf ".?spec.?infrastructure.?%s[?'%s']" $field .) }}
{{- end }}
{{- end }}
{{- $fix := include "mooring.useAClaim" $ }}
{{- $exemptOnServices := include "mooring.isAllowedOrController" $ }}
{{- include "mooring.fence" (dict
  "root" $ "name" "service-addresses" "group" "" "resource" "services"
  "exempt" $exemptOnServices
  "fenced" (merge (dict "spec.loadBalancerIP" ".spec.?loadBalancerIP") $onBoth)
  "fix" $fix
  "validationActions" .validationActions "namespaceSelector" .namespaceSelector) }}
{{- /* A deployer such as Flux writes externalIPs for the platform, and also relays what tenants ask for.
So it is held only to the served ranges, in range-fences.yaml. */}}
{{- $exemptOnExternalIPs := $exemptOnServices }}
{{- if include "mooring.publishesRanges" $ }}
{{- $exemptOnExternalIPs = printf "%s || authorizer.group('').resource('services').check('create').allowed()" $exemptOnServices }}
{{- end }}
{{- include "mooring.fence" (dict
  "root" $ "name" "service-external-ips" "group" "" "resource" "services"
  "exempt" $exemptOnExternalIPs
  "fenced" (dict "spec.externalIPs" ".spec.?externalIPs")
  "fix" $fix
  "validationActions" .validationActions "namespaceSelector" .namespaceSelector) }}
{{- include "mooring.fence" (dict
  "root" $ "name" "gateway-addresses" "group" "gateway.networking.k8s.io" "resource" "gateways"
  "exempt" $exempt
  "fenced" (merge $onGateways $onBoth)
  "fix" $fix
  "validationActions" .validationActions "namespaceSelector" .namespaceSelector) }}
{{- include "mooring.fence" (dict
  "root" $ "name" "claim-address-name" "group" $group "resource" "ipaddressclaims"
  "exempt" $exempt
  "fenced" (dict "spec.addressName" ".?spec.?addressName")
  "fix" "leave it out, or ask an admin"
  "validationActions" .validationActions "namespaceSelector" .namespaceSelector) }}
{{- end }}
{{- end }}
