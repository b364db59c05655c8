{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.ledger.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddressclaims.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring
    kind: IPAddressClaim
    plural: ipaddressclaims
    shortNames:
    - ipclaim
    singular: ipaddressclaim
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.className
      name: Class
      type: string
    - jsonPath: .status.addressList
      name: Addresses
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A namespace's hold on a public address, whether or not anything uses it.
        properties:
          spec:
            default: {}
            properties:
              addressName:
                description: The only IPAddress that this claim will take. For claims of one family.
                maxLength: 253
                type: string
              className:
                description: Empty means the default class.
                maxLength: 253
                type: string
              family:
                default: IPv4
                description: "`Dual` binds one address of each family."
                enum:
                - IPv4
                - IPv6
                - Dual
                type: string
            type: object
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              addressList:
                description: The addresses as text, because a printer column cannot join a list.
                type: string
              addresses:
                description: The bound addresses, sorted by name.
                items:
                  properties:
                    address:
                      type: string
                    name:
                      description: The name of the IPAddress.
                      type: string
                  required:
                  - address
                  - name
                  type: object
                type: array
              className:
                description: The resolved class. A change of the default class does not move it.
                type: string
              conditions:
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              phase:
                description: A claim that has been `Bound` never returns to `Pending`.
                enum:
                - Pending
                - Bound
                - Lost
                - null
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: IPAddressClaim
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
