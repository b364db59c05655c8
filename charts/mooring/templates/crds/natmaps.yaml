{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.placement.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: natmaps.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring-admin
    kind: NATMap
    plural: natmaps
    shortNames:
    - nmap
    singular: natmap
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .spec.summary.workload
      name: Workload
      type: string
    - jsonPath: .spec.summary.backends
      name: Backends
      type: string
    - jsonPath: .spec.summary.addresses
      name: Addresses
      type: string
    - jsonPath: .spec.summary.egress
      name: Egress
      type: string
    - jsonPath: .spec.role
      name: Role
      type: string
    - jsonPath: .status.conditions[?(@.type=="Programmed")].status
      name: Programmed
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The public addresses of one workload on one node.
        properties:
          spec:
            description: All public addresses of one workload on one node, so that they change together.
            properties:
              addresses:
                items:
                  description: One public address of the workload.
                  properties:
                    address:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                        rule: isIP(self)
                    announce:
                      default: None
                      description: How the node attracts an address's traffic. `None` leaves that to someone else.
                      enum:
                      - L2
                      - Route
                      - None
                      type: string
                    blockedOutboundPorts:
                      description: >-
                        The ports of the outside to which the workload can open no flow, from any
                        address.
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
                      maxItems: 32
                      type: array
                    contested:
                      description: >-
                        Whether an earlier holder has yet to confirm that it let go, so that the
                        announcement is repeated.
                      type: boolean
                    delivery:
                      description: >-
                        With `Translated`, the node maps an address onto its workload's pod IP. With
                        `Routed`, the guest holds it itself.
                      enum:
                      - Translated
                      - Routed
                      type: string
                    digest:
                      description: Stands for the Service's settings, since a Service has no generation.
                      type: string
                    egress:
                      default: false
                      description: >-
                        Whether the workload's new outbound flows of this family leave from this
                        address.
                      type: boolean
                    egressFor:
                      description: >-
                        The new outbound flows that leave from this address even if it is not the
                        primary.
                      items:
                        description: New outbound flows that match all that is given.
                        properties:
                          endPort:
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          port:
                            description: The peer's port, or the first of its range.
                            format: int32
                            maximum: 65535.0
                            minimum: 1.0
                            nullable: true
                            type: integer
                          protocol:
                            description: Absent means TCP with a port, and every protocol without.
                            enum:
                            - TCP
                            - UDP
                            - SCTP
                            - null
                            nullable: true
                            type: string
                          to:
                            description: The peers' CIDRs; empty means anyone outside the cluster.
                            items:
                              maxLength: 64
                              type: string
                            maxItems: 32
                            type: array
                        type: object
                      maxItems: 32
                      type: array
                    egressRank:
                      description: >-
                        The place of the first of those among the workload's rules of this family. The
                        first that matches wins.
                      format: int32
                      maximum: 32.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    filter:
                      default:
                        allowICMP: false
                        method: PortList
                      description: |-
                        What an address allows. Replies to the workload's own flows always pass.

                        The default allows nothing.
                      properties:
                        allowICMP:
                          default: false
                          description: Whether `PortList` allows echo requests.
                          type: boolean
                        method:
                          default: PortList
                          description: "`WholeIP` allows every IP protocol, `PortList` only listed ports."
                          enum:
                          - WholeIP
                          - PortList
                          type: string
                        ports:
                          description: The ports that `PortList` allows.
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
                          maxItems: 256
                          type: array
                        rules:
                          description: The ports that are remapped or have clients of their own, under either method.
                          items:
                            description: One public port, or those from `port` to `endPort`.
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
                              sourceRanges:
                                description: The clients that may call these ports, in place of the address's.
                                items:
                                  maxLength: 64
                                  type: string
                                maxItems: 32
                                type: array
                              targetPort:
                                description: The guest's port, or the first of its range. Absent means the same port.
                                format: int32
                                maximum: 65535.0
                                minimum: 1.0
                                nullable: true
                                type: integer
                            required:
                            - port
                            type: object
                          maxItems: 64
                          type: array
                        sourceRanges:
                          description: The allowed clients; empty means anyone. Ranges of one family close the other.
                          items:
                            maxLength: 49
                            type: string
                            x-kubernetes-validations:
                            - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                              rule: isCIDR(self)
                          maxItems: 128
                          type: array
                      type: object
                    interfaces:
                      description: |-
                        Where `L2` announces. Empty means the interfaces whose subnet holds the
                        address, or else those with a default route.
                      items:
                        type: string
                      type: array
                    limits:
                      description: >-
                        Rate limits for one address. Each applies to each direction apart, and only to
                        peers outside the cluster.
                      properties:
                        bitsPerSecond:
                          description: Counted from the IP header on, such as 100M or 2.5G.
                          nullable: true
                          x-kubernetes-int-or-string: true
                        newFlowsPerSecond:
                          nullable: true
                          x-kubernetes-int-or-string: true
                        packetsPerSecond:
                          nullable: true
                          x-kubernetes-int-or-string: true
                      type: object
                    prefixLength:
                      description: Of a routed prefix, whose first address is `address`.
                      format: int32
                      maximum: 64.0
                      minimum: 48.0
                      nullable: true
                      type: integer
                    service:
                      description: A Service in the workload's namespace.
                      properties:
                        name:
                          type: string
                        uid:
                          type: string
                      required:
                      - name
                      - uid
                      type: object
                    suspended:
                      description: Whether the address's traffic is stopped both ways, open flows included.
                      type: boolean
                  required:
                  - address
                  - digest
                  - service
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - address
                x-kubernetes-list-type: map
              backends:
                description: |-
                  The workload's pod IPs, at most one of each family. With none, the node only
                  attracts the addresses' traffic, and kube-proxy or Cilium forwards it.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                    rule: isIP(self)
                maxItems: 2
                type: array
              endedAt:
                description: >-
                  When the pod was found to have ended, if this node only keeps a migrated
                  workload's flows for another.
                format: date-time
                nullable: true
                type: string
              nodeName:
                maxLength: 253
                minLength: 1
                type: string
                x-kubernetes-validations:
                - message: nodeName is immutable
                  rule: self == oldSelf
              peers:
                description: >-
                  The other nodes that serve this workload, as in a migration. Their agents share
                  flow state.
                items:
                  type: string
                maxItems: 8
                type: array
              role:
                default: Active
                description: Every role translates; only `Active` announces.
                enum:
                - Active
                - Standby
                - Draining
                type: string
              runningSince:
                description: >-
                  When a container last started in the pod. A sandbox that is younger is another
                  pod's.
                format: date-time
                nullable: true
                type: string
              sandbox:
                description: |-
                  Changes when the pod, or its network sandbox, is a new one. The agent ties the addresses
                  to the pod's interface, and looks for that interface again only when this changes.
                maxLength: 253
                type: string
              summary:
                default:
                  addresses: ""
                  backends: ""
                  egress: ""
                  workload: ""
                description: The fields above as text, because a printer column cannot join a list.
                properties:
                  addresses:
                    default: ""
                    type: string
                  backends:
                    default: ""
                    type: string
                  egress:
                    default: ""
                    type: string
                  workload:
                    default: ""
                    type: string
                type: object
              withdrawing:
                description: Addresses that have been removed, until the agent confirms that they are gone.
                items:
                  properties:
                    address:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                        rule: isIP(self)
                    since:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      type: string
                  required:
                  - address
                  - since
                  type: object
                maxItems: 1024
                type: array
              workload:
                description: One VMI with all its launcher pods, one pod, or a load-balanced Service.
                properties:
                  kind:
                    enum:
                    - VirtualMachineInstance
                    - Pod
                    - Service
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    type: string
                required:
                - kind
                - name
                - namespace
                - uid
                type: object
            required:
            - nodeName
            - workload
            type: object
          status:
            description: What the agent has programmed, as the kernel confirmed it.
            nullable: true
            properties:
              addresses:
                default: []
                description: |-
                  One outcome for each of that generation's addresses, so that a change to
                  one address, or its failure, says nothing about the others.
                items:
                  properties:
                    address:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                        rule: isIP(self)
                    digest:
                      type: string
                    egress:
                      default: false
                      description: Whether the kernel sends the workload's new outbound flows from this address.
                      type: boolean
                    failure:
                      description: Absent when the address is programmed.
                      nullable: true
                      properties:
                        message:
                          type: string
                        reason:
                          enum:
                          - AddressConflict
                          - BackendLacksFamily
                          - InvalidFilter
                          - LimitExceeded
                          - NodeError
                          type: string
                      required:
                      - message
                      - reason
                      type: object
                    overShare:
                      description: >-
                        Whether the workload has lost flows in the last minute, for holding more than
                        its share of the node's.
                      type: boolean
                    serviceUID:
                      type: string
                    unconfigured:
                      description: >-
                        Whether the address is routed, and its guest has neither answered for it nor
                        sent from it.
                      type: boolean
                  required:
                  - address
                  - digest
                  - serviceUID
                  type: object
                maxItems: 64
                type: array
              conditions:
                default: []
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
              hasFlowsOf:
                default: []
                description: The peers whose flows an `Active` node has fetched since it saw that generation.
                items:
                  type: string
                maxItems: 8
                type: array
              observedGeneration:
                description: |-
                  The generation that this status describes. It confirms that generation's
                  withdrawals: it is written only once they have left the kernel.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: NATMap
        type: object
    selectableFields:
    - jsonPath: .spec.nodeName
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
