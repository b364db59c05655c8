{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.placement.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: natconfigs.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring-admin
    kind: NATConfig
    plural: natconfigs
    shortNames:
    - nconfig
    singular: natconfig
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The address ranges that every agent must know.
        properties:
          spec:
            description: >-
              The ranges that every agent must know. Placement writes the only one, named
              `cluster`.
            properties:
              blackholes:
                description: The addresses that every node offers to its routing daemon as blackhole routes.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                    rule: isCIDR(self)
                maxItems: 16384
                type: array
              internalRanges:
                default: []
                description: >-
                  Pods, Services and nodes. Traffic between a backend and these is never
                  translated.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                    rule: isCIDR(self)
                maxItems: 16384
                type: array
              nodeAddresses:
                description: >-
                  The nodes' addresses that no Node shows, such as IPv6 ones in an IPv4-only
                  cluster. No routed address may call them.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                    rule: isCIDR(self)
                maxItems: 16384
                type: array
              routedRanges:
                description: Those of the routed classes. Only an address's own guest may send from it.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                    rule: isCIDR(self)
                maxItems: 16384
                type: array
              servedRanges:
                default: []
                description: "Class ranges and other LoadBalancer addresses: public addresses inside this cluster."
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64
                    rule: isCIDR(self)
                maxItems: 16384
                type: array
              suspendedPods:
                description: >-
                  The pod IPs of suspended tenants and VMs. No node forwards between them and the
                  outside.
                items:
                  properties:
                    ip:
                      maxLength: 49
                      type: string
                      x-kubernetes-validations:
                      - message: must be an IP address, such as 192.0.2.7 or 2001:db8::7
                        rule: isIP(self)
                    until:
                      description: When the entry goes, if its pod has left the API.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - ip
                  type: object
                maxItems: 16384
                type: array
            type: object
          status:
            nullable: true
            properties:
              problems:
                default: []
                description: What keeps Mooring from working in this cluster as a whole.
                items:
                  properties:
                    message:
                      description: The cause and its fix.
                      type: string
                    reason:
                      description: One CamelCase word, such as `ForwardingOff`.
                      type: string
                  required:
                  - message
                  - reason
                  type: object
                type: array
              restore:
                description: The latest time that etcd was found to have gone back to an older state.
                nullable: true
                properties:
                  noticedAt:
                    description: >-
                      Time is a wrapper around time.Time which supports correct marshaling to YAML
                      and JSON.  Wrappers are provided for many of the factory methods that the time
                      package offers.
                    format: date-time
                    type: string
                  phase:
                    description: |-
                      While `Surveying`, some node has yet to say what it serves, so no address gets a new place. Once
                      `Surveyed`, only stranded addresses are held back. Once `Accepted`, the nodes give those up.
                    enum:
                    - Surveying
                    - Surveyed
                    - Accepted
                    type: string
                required:
                - noticedAt
                - phase
                type: object
            type: object
        required:
        - spec
        title: NATConfig
        type: object
        x-kubernetes-validations:
        - message: the only NATConfig is named cluster
          rule: self.metadata.name == 'cluster'
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
