{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.ledger.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddressclasses.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring-admin
    kind: IPAddressClass
    plural: ipaddressclasses
    shortNames:
    - ipclass
    singular: ipaddressclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.provisioner
      name: Provisioner
      type: string
    - jsonPath: .spec.delivery
      name: Delivery
      priority: 1
      type: string
    - jsonPath: .spec.reclaimPolicy
      name: ReclaimPolicy
      type: string
    - jsonPath: .status.loadBalancerClass
      name: LoadBalancerClass
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A source of public addresses, served by one provisioner.
        properties:
          spec:
            properties:
              allowances:
                description: |-
                  Who may hold addresses of this class. Absent means everyone, without limit.
                  Otherwise the first entry that matches a namespace applies, and no match means none.
                items:
                  properties:
                    maxAddresses:
                      description: How many addresses each may hold, Released ones included. Absent means no limit.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    namespaceSelector:
                      description: The namespaces that this entry covers. Absent or empty means all.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: >-
                            matchExpressions is a list of label selector requirements. The requirements are
                            ANDed.
                          items:
                            description: >-
                              A label selector requirement is a selector that contains values, a key, and an
                              operator that relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector applies to.
                                type: string
                              operator:
                                description: >-
                                  operator represents a key's relationship to a set of values. Valid operators
                                  are In, NotIn, Exists and DoesNotExist.
                                type: string
                              values:
                                description: >-
                                  values is an array of string values. If the operator is In or NotIn, the values
                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                  array must be empty. This array is replaced during a strategic merge patch.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: >-
                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                            "key", the operator is "In", and the values array contains only "value". The
                            requirements are ANDed.
                          type: object
                      type: object
                  type: object
                maxItems: 1024
                nullable: true
                type: array
              blockedOutboundPorts:
                description: >-
                  A workload that holds an address of this class can open no flow to these ports
                  of the outside.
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
                type: array
              delivery:
                default: Translated
                description: >-
                  With `Translated`, the node maps an address onto its workload's pod IP. With
                  `Routed`, the guest holds it itself.
                enum:
                - Translated
                - Routed
                type: string
                x-kubernetes-validations:
                - message: delivery is immutable
                  rule: self == oldSelf
              limits:
                description: >-
                  Rate limits for one address. Each applies to each direction apart, and only to
                  peers outside the cluster.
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
              parameters:
                description: Settings that only the provisioner reads.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              provisioner:
                description: The name of the provisioner that serves this class.
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: provisioner is immutable
                  rule: self == oldSelf
              reclaimPolicy:
                default: Retain
                description: Copied to each new address.
                enum:
                - Retain
                - Delete
                type: string
              releaseDelay:
                description: >-
                  How long an address stays Released before anyone may claim it. Unset, zero or
                  less means for ever, unless the address is to be deleted.
                maxLength: 49
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a duration in h, m or s, such as 720h or 1h30m
                  rule: self.matches('^[-+]?(0|([0-9]{1,12}([.][0-9]+)?(ns|us|µs|ms|s|m|h))+)$')
            required:
            - provisioner
            type: object
          status:
            nullable: true
            properties:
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
              lastAddresses:
                description: >-
                  The address of each family that the built-in provisioner gave last. It walks on
                  from there.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                    rule: isIP(self)
                maxItems: 2
                type: array
              loadBalancerClass:
                description: |-
                  What a Service must carry to use this class; empty means none.
                  Valid only while Accepted is True for the current generation.
                type: string
            type: object
        required:
        - spec
        title: IPAddressClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
