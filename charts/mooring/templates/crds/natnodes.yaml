{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.placement.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: natnodes.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    categories:
    - mooring-admin
    kind: NATNode
    plural: natnodes
    shortNames:
    - nnode
    singular: natnode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.datapath
      name: Datapath
      type: string
    - jsonPath: .status.addresses
      name: Addresses
      type: integer
    - jsonPath: .status.problems[0].reason
      name: Problem
      type: string
    - jsonPath: .status.version
      name: Version
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An agent's report on itself and its node.
        properties:
          spec:
            description: "Empty: a NATNode is all status. Its agent creates it under the node's name."
            type: object
          status:
            nullable: true
            properties:
              addresses:
                description: How many addresses the node serves.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              backendInterfaces:
                default: []
                description: The interfaces that lead to backends.
                items:
                  type: string
                type: array
              changes:
                default: 0
                description: |-
                  How often the node's NATMaps have changed since the agent started. Writing it is what lets
                  the agent notice when this object goes back to an older version.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              datapath:
                enum:
                - ebpf
                - nftables
                type: string
              datapathReason:
                description: Why that datapath was chosen.
                type: string
              endpoint:
                description: The address and number of the agent's TLS port.
                nullable: true
                type: string
              fingerprint:
                description: "`sha256:` and the digest of that port's certificate. Each start of the agent makes a new one."
                nullable: true
                type: string
              lastRestore:
                description: >-
                  The latest restore of etcd that `stranded` takes into account, by its
                  `noticedAt` in the NATConfig.
                format: date-time
                nullable: true
                type: string
              maxAddresses:
                description: How many it can serve.
                format: int64
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              noticedRestore:
                default: false
                description: Whether the agent has noticed a later restore than that.
                type: boolean
              otherAddresses:
                default: []
                description: >-
                  The node's addresses outside the cluster's own ranges, while the cluster has a
                  routed class.
                items:
                  type: string
                maxItems: 64
                type: array
              pod:
                description: The agent's Pod, whose proxy leads to that port.
                nullable: true
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                required:
                - name
                - namespace
                type: object
              problems:
                default: []
                description: What an admin should fix on this node.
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
              reserved:
                default: []
                description: Addresses of the classes' ranges that the node's network already uses.
                items:
                  properties:
                    address:
                      type: string
                    reason:
                      description: What it is, such as `the gateway of eth0`.
                      type: string
                  required:
                  - address
                  - reason
                  type: object
                type: array
              stranded:
                default: []
                description: >-
                  Addresses that the node still serves, though the cluster has forgotten so in a
                  restore of etcd.
                items:
                  properties:
                    address:
                      type: string
                    namespace:
                      description: The namespace that it is served for.
                      type: string
                  required:
                  - address
                  - namespace
                  type: object
                type: array
              suspensions:
                default: ""
                description: >-
                  A digest of the NATConfig's `suspendedPods` and `blackholes`, as its kernel
                  holds them. Empty if it holds none.
                type: string
              uplinks:
                default: []
                description: The interfaces that face the outside.
                items:
                  type: string
                type: array
              version:
                description: The agent's version.
                type: string
            required:
            - addresses
            - datapath
            - datapathReason
            - maxAddresses
            - version
            type: object
        required:
        - spec
        title: NATNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
