{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.ledger.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddressallowances.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring
    kind: IPAddressAllowance
    plural: ipaddressallowances
    shortNames:
    - ipallowance
    singular: ipaddressallowance
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.isDefault
      name: Default
      type: boolean
    - jsonPath: .spec.maxAddresses
      name: Most
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Says that a namespace may use the class of this name. The controller writes it,
          and an edit changes nothing.
        properties:
          spec:
            properties:
              delivery:
                description: >-
                  With `Translated`, the node maps an address onto its workload's pod IP. With
                  `Routed`, the guest holds it itself.
                enum:
                - Translated
                - Routed
                type: string
              isDefault:
                default: false
                description: Whether claims that name no class get this one.
                type: boolean
              maxAddresses:
                description: >-
                  How many of its addresses the namespace may hold, resting ones included. Absent
                  means no limit.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              resting:
                description: >-
                  The lowest of the released addresses that the namespace's next claims take
                  again, unless held or suspended.
                items:
                  properties:
                    address:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                        rule: isIP(self)
                    until:
                      description: When it may go to others. Absent means when an admin frees it.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - address
                  type: object
                maxItems: 64
                type: array
              restingCount:
                default: 0
                description: How many there are in all.
                format: int32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: IPAddressAllowance
        type: object
    served: true
    storage: true
{{- end }}
