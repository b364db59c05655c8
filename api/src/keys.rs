//! Well-known names: provisioners, finalizers, labels and annotations.

pub const BUILT_IN_PROVISIONER: &str = "mooring.drivers.local.sdn.cozystack.io";
pub const METALLB_PROVISIONER: &str = "metallb.drivers.local.sdn.cozystack.io";
pub const CILIUM_PROVISIONER: &str = "cilium.drivers.local.sdn.cozystack.io";

/// The `loadBalancerClass` that keeps other load balancers off a Service of the built-in provisioner.
pub const LOAD_BALANCER_CLASS: &str = "local.sdn.cozystack.io/mooring";
/// The name under which the API server records the controller's writes.
pub const FIELD_MANAGER: &str = "mooring-controller";
/// The reason of a NATNode's problem while cozy-proxy's table serves the node.
pub const COZY_PROXY_TABLE: &str = "CozyProxyTable";

/// The Lease, in the controller's namespace, that its leading replica renews.
pub const CONTROLLER_LEASE: &str = "mooring-controller";

pub mod finalizer {
    /// On a class, until none of its addresses is left.
    pub const CLASS: &str = "local.sdn.cozystack.io/class-protection";
    /// On an address, until no live claim is bound to it.
    pub const ADDRESS: &str = "local.sdn.cozystack.io/address-protection";
    /// On a claim, until its addresses are reclaimed.
    pub const CLAIM: &str = "local.sdn.cozystack.io/claim-protection";
    /// On a built-in address, until no NATMap lists it.
    pub const BUILT_IN_TEARDOWN: &str = "mooring.drivers.local.sdn.cozystack.io/teardown";
    /// On a MetalLB address, until its pin and reservation are undone.
    pub const METALLB_TEARDOWN: &str = "metallb.drivers.local.sdn.cozystack.io/teardown";
    /// On a Cilium address, likewise.
    pub const CILIUM_TEARDOWN: &str = "cilium.drivers.local.sdn.cozystack.io/teardown";
}

pub mod annotation {
    /// On a class: `"true"` serves claims that name no class.
    pub const DEFAULT_CLASS: &str = "ipaddressclass.local.sdn.cozystack.io/is-default-class";
    /// On a class: `"true"` serves LoadBalancer Services that name no claim.
    pub const AUTO_CLAIM_CLASS: &str = "ipaddressclass.local.sdn.cozystack.io/is-auto-claim-class";
    /// On an address: `"true"` keeps it Released past its class's delay.
    pub const HELD: &str = "ipaddress.local.sdn.cozystack.io/held";
    /// On an address: stops its traffic. The value is the reason.
    pub const SUSPENDED: &str = "ipaddress.local.sdn.cozystack.io/suspended";
    /// On a suspended address: `"true"` has nodes offer it to BGP as a blackhole route, and not announce it.
    pub const BLACKHOLE: &str = "ipaddress.local.sdn.cozystack.io/blackhole";
    /// On a Namespace: why it has the label [`super::label::SUSPENDED`].
    pub const SUSPENSION_REASON: &str = "local.sdn.cozystack.io/suspension-reason";
    /// On a Namespace, followed by a VM's name: stops that VM's outside traffic. The value is the reason.
    pub const SUSPENDED_VM: &str = "suspended-vm.local.sdn.cozystack.io/";
    /// On an address just drawn for a claim, until the ledger has checked that no other draw raced it.
    pub const PROVISIONAL: &str = "ipaddress.local.sdn.cozystack.io/provisional";
    /// On an address: its own UID, once the ledger knows what became of its claim. A restored copy shows another.
    pub const ADDRESS_UID: &str = "ipaddress.local.sdn.cozystack.io/uid";
    /// On a Released address: `"true"` says that its claim was minted, so it is deleted when it has rested.
    pub const MINTED: &str = "ipaddress.local.sdn.cozystack.io/minted";
    /// On an address that is being transferred: its former `claimRef` as JSON, until that claim is deleted.
    pub const FORMER_CLAIM: &str = "ipaddress.local.sdn.cozystack.io/former-claim";
    /// On a claim or attachment: the addresses that it has had. It takes no others while this stays.
    pub const ADDRESSES: &str = "local.sdn.cozystack.io/addresses";
    /// On a claim: the provisioner that may create its addresses.
    pub const PROVISIONER: &str = "local.sdn.cozystack.io/provisioner";
    /// On a claim or attachment: its own UID, which a restored copy still shows.
    /// On an address that a restored claim took back: that claim's UIDs, newest first.
    pub const UID: &str = "local.sdn.cozystack.io/uid";
    /// On a minted claim: the UID of its attachment, which a restored copy still shows.
    pub const ATTACHMENT_UID: &str = "local.sdn.cozystack.io/attachment-uid";
    /// On an attachment: orders it among those that were made in the same second.
    pub const SEQUENCE: &str = "local.sdn.cozystack.io/sequence";
    /// On an attachment: which it has of the fields that Cozystack's schema lacks, so that their loss shows.
    pub const FILTERS: &str = "local.sdn.cozystack.io/filters";
    /// On an attachment: the last write of its status by another controller before ours took it on.
    pub const ADOPTED: &str = "local.sdn.cozystack.io/adopted";
    /// On a Service or a Gateway: the claim whose addresses it uses.
    pub const CLAIM: &str = "local.sdn.cozystack.io/ip-address-claim";
    /// On a Service: the class to auto-claim from.
    pub const CLASS: &str = "local.sdn.cozystack.io/ip-address-class";
    /// On a Service: `"false"` declines auto-claim.
    pub const AUTO_CLAIM: &str = "local.sdn.cozystack.io/auto-claim";
    /// On a delegated Service: `Auto`, `Primary` or `Never`.
    pub const EGRESS: &str = "local.sdn.cozystack.io/egress";
    /// On a delegated Service: more ports, such as `udp/51820,tcp/30000-30100,tcp/2222:22@192.0.2.0/24`.
    pub const EXTRA_PORTS: &str = "local.sdn.cozystack.io/extra-ports";
    /// On a delegated Service: the outbound flows that leave from its address, such as `tcp/25,@192.0.2.0/24`.
    pub const EGRESS_FOR: &str = "local.sdn.cozystack.io/egress-for";
    /// On a delegated Service: `Never` or `OnNotReady`.
    pub const FAILOVER: &str = "local.sdn.cozystack.io/failover";
    /// On an attachment's Service: `"true"` says that its application has a guard, without which it may not stay.
    pub const GUARDED: &str = "local.sdn.cozystack.io/guarded";
    /// On a claim that was minted and then detached: the name of its attachment, by which the plugin still knows it.
    pub const NAME: &str = "local.sdn.cozystack.io/name";
    /// On a Namespace: the domains under which its attachments may use hostnames, separated by commas.
    pub const DOMAINS: &str = "local.sdn.cozystack.io/domains";
    /// On a Namespace: the Gateway of its attachments that name none, as `NAME` or `NAMESPACE/NAME`.
    pub const GATEWAY: &str = "local.sdn.cozystack.io/gateway";
    /// On an EndpointSlice or a route of ours: stands for its contents.
    pub const DIGEST: &str = "local.sdn.cozystack.io/digest";
    /// How the annotations of external-dns start.
    pub const EXTERNAL_DNS: [&str; 2] = ["external-dns.alpha.kubernetes.io/", "external-dns.kubernetes.io/"];
    /// On a delegated Service: exactly `"true"` allows every protocol and port.
    pub const WHOLE_IP: &str = "networking.cozystack.io/wholeIP";
    /// On a delegated Service: exactly `"true"` allows echo requests.
    pub const ALLOW_ICMP: &str = "networking.cozystack.io/allowICMP";
    /// On a Service: the allowed clients, from before `spec.loadBalancerSourceRanges`.
    pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
    /// On a Service: the addresses that MetalLB must give it.
    pub const METALLB_IPS: &str = "metallb.io/loadBalancerIPs";
    /// The same, as MetalLB before 0.14.9 reads it.
    pub const METALLB_LEGACY_IPS: &str = "metallb.universe.tf/loadBalancerIPs";
    /// On a Service: `"true"` says that the provisioner wrote the pin, and may remove it.
    pub const METALLB_PINNED: &str = "metallb.drivers.local.sdn.cozystack.io/pinned";
    /// On a Service: the addresses that Cilium must give it.
    pub const CILIUM_IPS: &str = "lbipam.cilium.io/ips";
    /// On the admission policies' parameter: the CIDRs of the classes and of all IPAddresses.
    pub const RESERVED_RANGES: &str = "local.sdn.cozystack.io/reserved-ranges";
    /// On the same: the MetalLB pools that hold some of those.
    pub const RESERVED_POOLS: &str = "local.sdn.cozystack.io/reserved-pools";
    /// On the same: those CIDRs, with the addresses of delegated Services.
    pub const PROTECTED_RANGES: &str = "local.sdn.cozystack.io/protected-ranges";
    /// On the same: each class's CIDRs when it was last accepted, as JSON by its UID.
    pub const ACCEPTED_RANGES: &str = "local.sdn.cozystack.io/accepted-ranges";
    /// On the same: those CIDRs, with every allocator's pools and all that Services show.
    pub const SERVED_RANGES: &str = "local.sdn.cozystack.io/served-ranges";
    /// All that ask an allocator for an address, a pool or sharing. The chart's policy fences the same.
    pub const ADDRESS_CHOICES: [&str; 10] = [
        METALLB_IPS,
        "metallb.io/address-pool",
        "metallb.io/allow-shared-ip",
        METALLB_LEGACY_IPS,
        "metallb.universe.tf/address-pool",
        "metallb.universe.tf/allow-shared-ip",
        CILIUM_IPS,
        "lbipam.cilium.io/sharing-key",
        "io.cilium/lb-ipam-ips",
        "io.cilium/lb-ipam-sharing-key",
    ];
}

pub mod label {
    /// On a Service: delegates it to the proxy of that name.
    pub const SERVICE_PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
    /// On a Namespace: stops the outside traffic of all its pods. The value names the tenant that was suspended,
    /// which may be an ancestor.
    pub const SUSPENDED: &str = "local.sdn.cozystack.io/suspended";
    /// On a Namespace of Cozystack, followed by the namespace of each of its ancestors.
    pub const TENANT: &str = "tenant.cozystack.io/";
    /// On a Namespace of Cozystack: the tenant's domain.
    pub const HOST: &str = "namespace.cozystack.io/host";
    /// On a Namespace of Cozystack: the namespace of the tenant's Gateway, which may be an ancestor's.
    pub const GATEWAY_OWNER: &str = "namespace.cozystack.io/gateway";
    /// On a Node: `"true"` has its agent replace cozy-proxy there.
    pub const TAKEOVER: &str = "local.sdn.cozystack.io/takeover";
    /// On a Node: keeps it from announcing load-balanced addresses.
    pub const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    /// On what an attachment made: its name, for people only.
    pub const ATTACHMENT: &str = "cozystack.io/endpoint-attachment";
    pub const APPLICATION_GROUP: &str = "apps.cozystack.io/application.group";
    pub const APPLICATION_KIND: &str = "apps.cozystack.io/application.kind";
    pub const APPLICATION_NAME: &str = "apps.cozystack.io/application.name";
    /// On a Service: `"true"` says that tenants may see and attach it.
    pub const TENANT_RESOURCE: &str = "internal.cozystack.io/tenantresource";
    /// On a Service: it mirrors the Service of this name in a tenant's own Kubernetes cluster.
    pub const GUEST_SERVICE: &str = "cluster.x-k8s.io/tenant-service-name";
    /// On a Service that we would make again.
    pub const EXCLUDE_FROM_BACKUP: &str = "velero.io/exclude-from-backup";
    /// On a Service in the provisioner's namespace: `"true"` says that it parks an idle address.
    pub const METALLB_PLACEHOLDER: &str = "metallb.drivers.local.sdn.cozystack.io/placeholder";
    /// The same, for Cilium.
    pub const CILIUM_PLACEHOLDER: &str = "cilium.drivers.local.sdn.cozystack.io/placeholder";
    /// On a Service: `"true"` says that the provisioner wrote Cilium's pin. Reserved pools select on it.
    pub const CILIUM_PINNED: &str = "cilium.drivers.local.sdn.cozystack.io/pinned";
}
