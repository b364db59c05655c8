{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.ledger.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddresses.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring-admin
    kind: IPAddress
    plural: ipaddresses
    shortNames:
    - pubip
    singular: ipaddress
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.className
      name: Class
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.claimRef.namespace
      name: ClaimNamespace
      type: string
    - jsonPath: .spec.claimRef.name
      name: Claim
      type: string
    - jsonPath: .status.associatedTo.name
      name: AttachedTo
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One reserved public address, and the claim that holds it.
        properties:
          spec:
            properties:
              address:
                description: One IP address, or in a routed class an IPv6 prefix from /48 to /64.
                maxLength: 64
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: address is immutable
                  rule: self == oldSelf
              claimRef:
                description: The sole record of a binding.
                nullable: true
                properties:
                  name:
                    minLength: 1
                    type: string
                  namespace:
                    minLength: 1
                    type: string
                  uid:
                    description: Left empty to pre-bind; the ledger fills it in.
                    type: string
                required:
                - name
                - namespace
                type: object
              className:
                maxLength: 253
                minLength: 1
                type: string
              overrides:
                description: What one address has in place of its class's settings.
                nullable: true
                properties:
                  blockedOutboundPorts:
                    description: Replaces the class's list. An empty one lifts it.
                    items:
                      description: One port, or the ports from `port` to `endPort`.
                      properties:
                        endPort:
                          format: int32
                          maximum: 65535.0
                          minimum: 1.0
                          nullable: true
                          type: integer
                        port:
                          format: int32
                          maximum: 65535.0
                          minimum: 1.0
                          type: integer
                        protocol:
                          default: TCP
                          description: A transport protocol with ports.
                          enum:
                          - TCP
                          - UDP
                          - SCTP
                          type: string
                      required:
                      - port
                      type: object
                      x-kubernetes-validations:
                      - message: endPort must not be below port
                        rule: "!has(self.endPort) || self.endPort >= self.port"
                    maxItems: 32
                    nullable: true
                    type: array
                  limits:
                    description: Replaces all of the class's limits. An empty object lifts them.
                    nullable: true
                    properties:
                      bitsPerSecond:
                        description: Counted from the IP header on, such as 100M or 2.5G.
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity from 1 to 100G with no unit, such as 500, 20k, 100M or 2.5G
                          rule: "type(self) == int ? self >= 1 && self <= 100000000000 : self.matches('^[0-9]+(([.][0-9]+)?([kMG]|[KMG]i))?$') && !quantity(self).isLessThan(quantity('1')) && !quantity(self).isGreaterThan(quantity('100G'))"
                      newFlowsPerSecond:
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity from 1 to 100G with no unit, such as 500, 20k, 100M or 2.5G
                          rule: "type(self) == int ? self >= 1 && self <= 100000000000 : self.matches('^[0-9]+(([.][0-9]+)?([kMG]|[KMG]i))?$') && !quantity(self).isLessThan(quantity('1')) && !quantity(self).isGreaterThan(quantity('100G'))"
                      packetsPerSecond:
                        nullable: true
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be a quantity from 1 to 100G with no unit, such as 500, 20k, 100M or 2.5G
                          rule: "type(self) == int ? self >= 1 && self <= 100000000000 : self.matches('^[0-9]+(([.][0-9]+)?([kMG]|[KMG]i))?$') && !quantity(self).isLessThan(quantity('1')) && !quantity(self).isGreaterThan(quantity('100G'))"
                    type: object
                  namespace:
                    description: >-
                      They apply only while this namespace holds the address, so that no later holder
                      inherits them.
                    maxLength: 63
                    minLength: 1
                    type: string
                required:
                - namespace
                type: object
              reclaimPolicy:
                default: Retain
                description: Whether an address outlives its claim (`Retain`) or goes with it (`Delete`).
                enum:
                - Retain
                - Delete
                type: string
              source:
                description: Where the address came from.
                properties:
                  fromClass:
                    description: The address was carved from its class's ranges.
                    nullable: true
                    type: object
                  providerRef:
                    description: The address is a reservation that a provider holds under this id.
                    nullable: true
                    properties:
                      id:
                        minLength: 1
                        type: string
                    required:
                    - id
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set exactly one of fromClass and providerRef
                  rule: has(self.fromClass) != has(self.providerRef)
            required:
            - address
            - className
            - source
            type: object
          status:
            nullable: true
            properties:
              associatedTo:
                description: The address's present user. Absent means reserved and idle.
                nullable: true
                properties:
                  kind:
                    description: Service or Gateway.
                    minLength: 1
                    type: string
                  name:
                    minLength: 1
                    type: string
                  namespace:
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                - namespace
                type: object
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
              phase:
                description: "`Conflict` and `Lost` are the provisioner's to set and clear, the others the ledger's."
                enum:
                - Pending
                - Available
                - Bound
                - Released
                - Conflict
                - Lost
                - null
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: IPAddress
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
