{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.attachments.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: endpointattachments.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring
    kind: EndpointAttachment
    plural: endpointattachments
    shortNames:
    - epa
    singular: endpointattachment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.applicationRef.name
      name: Application
      type: string
    - jsonPath: .spec.endpoint.serviceName
      name: Endpoint
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.addressList
      name: Addresses
      type: string
    - jsonPath: .status.conditions[?(@.type=="EgressPrimary")].status
      name: Egress
      type: string
    - jsonPath: .status.nodeName
      name: Node
      type: string
    - jsonPath: .status.url
      name: URL
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Publishes one endpoint of an application on a public address, or under a
          hostname of a shared Gateway.
        properties:
          spec:
            properties:
              applicationRef:
                description: >-
                  A Cozystack application, a KubeVirt VirtualMachine, a Pod or a Service, in the
                  attachment's namespace.
                properties:
                  group:
                    default: apps.cozystack.io
                    maxLength: 253
                    type: string
                  kind:
                    maxLength: 63
                    minLength: 1
                    type: string
                  name:
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
                x-kubernetes-validations:
                - message: applicationRef is immutable
                  rule: self == oldSelf
              endpoint:
                nullable: true
                properties:
                  routeName:
                    description: >-
                      One of the application's tenant-facing HTTPRoutes, whose rules are served under
                      the hostname too.
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                  serviceName:
                    description: One of the application's tenant-facing Services.
                    maxLength: 63
                    minLength: 1
                    nullable: true
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set serviceName or routeName, but not both
                  rule: has(self.serviceName) != has(self.routeName)
              gateway:
                description: >-
                  Publishes the endpoint under a hostname or a port of a Gateway, whose address
                  others share.
                nullable: true
                properties:
                  gatewayRef:
                    description: Absent means the namespace's own default.
                    nullable: true
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                      namespace:
                        description: >-
                          Absent means that of the default Gateway if it has this name, and else the
                          attachment's.
                        maxLength: 63
                        minLength: 1
                        nullable: true
                        type: string
                    required:
                    - name
                    type: object
                  hostname:
                    description: A name under one of the namespace's domains.
                    maxLength: 254
                    type: string
                    x-kubernetes-validations:
                    - message: "may not be a wildcard: make one attachment for each hostname"
                      rule: "!self.contains('*')"
                    - message: must be a DNS name such as shop.example.org, in punycode if it is not ASCII
                      rule: "self.contains('*') || (self.trim() + (self.trim().endsWith('.') ? '' : '.')).matches('^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])+$')"
                    - message: may have at most 253 characters
                      rule: self.trim().size() <= 253 || self.endsWith('.')
                    - message: "hostname is immutable: create another attachment"
                      rule: >-
                        (self.trim() + '..').lowerAscii().replace('...', '..') == (oldSelf.trim() +
                        '..').lowerAscii().replace('...', '..')
                  port:
                    description: >-
                      The Gateway's port, where several would do, or for HTTP without TLS on a
                      Gateway that has both.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  protocol:
                    description: "`HTTP` ends TLS at the Gateway, `TLSPassthrough` leaves it to the endpoint, and `TCP` takes a whole port."
                    enum:
                    - TLSPassthrough
                    - TCP
                    - HTTP
                    type: string
                  targetPort:
                    description: >-
                      The endpoint's port. Absent means a Service's only one, else 80 for HTTP, 443
                      for TLS, and the Gateway's for TCP.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                required:
                - hostname
                - protocol
                type: object
                x-kubernetes-validations:
                - message: "protocol is immutable: create another attachment"
                  rule: self.protocol == oldSelf.protocol
                - message: "with protocol TCP, port and gatewayRef are immutable: create another attachment"
                  rule: "self.protocol != 'TCP' || self.?port.orValue(0) == oldSelf.?port.orValue(0) && (has(self.gatewayRef) ? has(oldSelf.gatewayRef) && self.gatewayRef == oldSelf.gatewayRef : !has(oldSelf.gatewayRef))"
              loadBalancer:
                description: Publishes the endpoint through a LoadBalancer Service of its own.
                nullable: true
                properties:
                  allowICMP:
                    description: Whether PortList allows echo requests. Absent means true.
                    nullable: true
                    type: boolean
                  claimName:
                    description: Uses this claim, which outlives the attachment.
                    maxLength: 253
                    nullable: true
                    type: string
                  className:
                    description: >-
                      Mints a claim of this class. With neither this nor claimName, the default class
                      is used.
                    maxLength: 253
                    nullable: true
                    type: string
                  egress:
                    description: >-
                      Whether the workload's own connections leave from this address. Absent means
                      Auto.
                    enum:
                    - Auto
                    - Primary
                    - Never
                    - null
                    nullable: true
                    type: string
                  egressFor:
                    description: >-
                      The workload's new outbound flows that leave from this address and not the
                      primary. The oldest attachment that matches wins.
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
                            x-kubernetes-validations:
                            - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                              rule: isCIDR(self.trim()) || isIP(self.trim())
                            - message: "has host bits set: write the network's first address, or one address with no prefix"
                              rule: "!isCIDR(self.trim()) || cidr(self.trim()).masked() == cidr(self.trim())"
                          maxItems: 32
                          type: array
                      type: object
                      x-kubernetes-validations:
                      - message: "set protocol, port or to; for all flows, set egress: Primary"
                        rule: has(self.protocol) || has(self.port) || (has(self.to) && size(self.to) > 0)
                      - message: endPort needs port, and must not be below it
                        rule: "!has(self.endPort) || (has(self.port) && self.endPort >= self.port)"
                    maxItems: 32
                    type: array
                  extraPorts:
                    description: |-
                      More for PortList to allow: UDP, SCTP, ranges, remapped ports, and ports with clients of their own.
                      Under WholeIP an entry only remaps or narrows.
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
                            x-kubernetes-validations:
                            - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                              rule: isCIDR(self.trim()) || isIP(self.trim())
                            - message: "has host bits set: write the network's first address, or one address with no prefix"
                              rule: "!isCIDR(self.trim()) || cidr(self.trim()).masked() == cidr(self.trim())"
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
                      x-kubernetes-validations:
                      - message: endPort must not be below port
                        rule: "!has(self.endPort) || self.endPort >= self.port"
                      - message: "the range would lead past port 65535: lower targetPort"
                        rule: "!has(self.endPort) || !has(self.targetPort) || self.targetPort + self.endPort - self.port <= 65535"
                    maxItems: 256
                    type: array
                  failover:
                    description: For an endpoint that selects several workloads. Absent means Never.
                    enum:
                    - Never
                    - OnNotReady
                    - null
                    nullable: true
                    type: string
                  family:
                    description: Given to a minted claim, and compared with a named one.
                    enum:
                    - IPv4
                    - IPv6
                    - Dual
                    - null
                    nullable: true
                    type: string
                  method:
                    description: >-
                      Maps the address onto one workload, both ways. Absent means ordinary load
                      balancing.
                    enum:
                    - WholeIP
                    - PortList
                    - null
                    nullable: true
                    type: string
                  ports:
                    description: >-
                      The endpoint's ports to publish; empty means all. For a VM, the TCP ports to
                      open.
                    items:
                      format: int32
                      maximum: 65535.0
                      minimum: 1.0
                      type: integer
                    maxItems: 256
                    type: array
                    x-kubernetes-list-type: set
                  sourceRanges:
                    description: The clients that may reach the address; empty means anyone.
                    items:
                      maxLength: 64
                      type: string
                      x-kubernetes-validations:
                      - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                        rule: isCIDR(self.trim()) || isIP(self.trim())
                      - message: "has host bits set: write the network's first address, or one address with no prefix"
                        rule: "!isCIDR(self.trim()) || cidr(self.trim()).masked() == cidr(self.trim())"
                    maxItems: 128
                    type: array
                type: object
                x-kubernetes-validations:
                - message: set className to mint a claim or claimName to use one, not both
                  rule: "!(has(self.className) && has(self.claimName))"
                - message: "className is immutable: create another attachment"
                  rule: >-
                    has(self.className) == has(oldSelf.className) && (!has(self.className) ||
                    self.className == oldSelf.className)
                - message: "claimName is immutable: create another attachment"
                  rule: >-
                    has(self.claimName) == has(oldSelf.claimName) && (!has(self.claimName) ||
                    self.claimName == oldSelf.claimName)
                - message: "family is immutable: create another attachment"
                  rule: >-
                    has(self.family) == has(oldSelf.family) && (!has(self.family) || self.family ==
                    oldSelf.family)
                - message: method PortList needs ports or extraPorts
                  rule: "!has(self.method) || self.method != 'PortList' || (has(self.ports) && size(self.ports) > 0) || (has(self.extraPorts) && size(self.extraPorts) > 0)"
                - message: allowICMP needs method PortList
                  rule: "!has(self.allowICMP) || (has(self.method) && self.method == 'PortList')"
                - message: >-
                    extraPorts needs method PortList, or WholeIP and a targetPort or sourceRanges
                    in each entry
                  rule: "!has(self.extraPorts) || (has(self.method) && (self.method == 'PortList' || self.extraPorts.all(it, has(it.targetPort) || has(it.sourceRanges))))"
                - message: egress needs a method
                  rule: "!has(self.egress) || has(self.method)"
                - message: egressFor needs a method
                  rule: "!has(self.egressFor) || has(self.method)"
                - message: "failover needs a method: without one, clients are spread over all ready pods"
                  rule: "!has(self.failover) || has(self.method)"
            required:
            - applicationRef
            type: object
            x-kubernetes-validations:
            - message: "an application needs endpoint.serviceName; without it, applicationRef must be {group: kubevirt.io, kind: VirtualMachine}, {group: \"\", kind: Pod} or {group: \"\", kind: Service}"
              rule: "has(self.endpoint) || (self.applicationRef.group == 'kubevirt.io' ? self.applicationRef.kind == 'VirtualMachine' : self.applicationRef.group == '' && self.applicationRef.kind in ['Pod', 'Service'])"
            - message: "a VirtualMachine, Pod or Service is its own endpoint: leave endpoint out"
              rule: "!has(self.endpoint) || !(self.applicationRef.group in ['', 'kubevirt.io'])"
            - message: >-
                set loadBalancer for an address of its own, or gateway for a hostname, but not
                both
              rule: has(self.loadBalancer) != has(self.gateway)
            - message: "an attachment cannot change between loadBalancer and gateway: create another"
              rule: has(self.gateway) == has(oldSelf.gateway)
            - message: endpoint.routeName needs gateway with protocol HTTP and no targetPort
              rule: "!has(self.endpoint) || !has(self.endpoint.routeName) || has(self.gateway) && self.gateway.protocol == 'HTTP' && !has(self.gateway.targetPort)"
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              addressList:
                description: The addresses as text, because a printer column cannot join a list.
                type: string
              addresses:
                description: The claim's addresses.
                items:
                  type: string
                type: array
              claimName:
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
              delivery:
                description: >-
                  With `Translated`, the node maps an address onto its workload's pod IP. With
                  `Routed`, the guest holds it itself.
                enum:
                - Translated
                - Routed
                type: string
              gateway:
                description: The Gateway and port that admit the attachment, or that last did.
                nullable: true
                properties:
                  addresses:
                    default: []
                    description: Where the hostname's DNS records should point.
                    items:
                      type: string
                    type: array
                  name:
                    type: string
                  namespace:
                    type: string
                  port:
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - name
                - namespace
                - port
                type: object
              nodeName:
                description: The node that serves the addresses, with a method.
                type: string
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              phase:
                enum:
                - Pending
                - Attached
                - Detached
                - null
                nullable: true
                type: string
              routeName:
                description: The route that was rendered for a hostname.
                type: string
              serviceName:
                description: The Service that was rendered.
                type: string
              url:
                description: Where clients reach the endpoint through the Gateway.
                type: string
            type: object
        required:
        - spec
        title: EndpointAttachment
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
