//! The few fields that we read of other projects' kinds.

use k8s_openapi::{
    ClusterResourceScope, NamespaceResourceScope, api::networking::v1::ServiceCIDRSpec,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use mooring_api::condition::Condition;
use serde::Deserialize;
use serde_json::Value;

macro_rules! foreign_kind {
    ($kind:ident, $group:literal, $version:literal, $plural:literal, $scope:ty $(, $part:ident: $fields:ty)*) => {
        #[derive(Clone, Debug, Deserialize)]
        pub(crate) struct $kind {
            pub metadata: ObjectMeta,
            $(#[serde(default)] pub $part: $fields,)*
        }

        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &str = concat!($group, "/", $version);
            const GROUP: &str = $group;
            const KIND: &str = stringify!($kind);
            const VERSION: &str = $version;
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

foreign_kind!(HelmRelease, "helm.toolkit.fluxcd.io", "v2", "helmreleases", NamespaceResourceScope, spec: ReleaseSpec, status: ReleaseStatus);
foreign_kind!(ApplicationDefinition, "cozystack.io", "v1alpha1", "applicationdefinitions", ClusterResourceScope, spec: DefinitionSpec);
foreign_kind!(VirtualMachine, "kubevirt.io", "v1", "virtualmachines", NamespaceResourceScope);
foreign_kind!(VirtualMachineInstance, "kubevirt.io", "v1", "virtualmachineinstances", NamespaceResourceScope, spec: VmiSpec, status: VmiStatus);
foreign_kind!(ServiceCIDR, "networking.k8s.io", "v1beta1", "servicecidrs", ClusterResourceScope, spec: ServiceCIDRSpec);
foreign_kind!(HTTPRoute, "gateway.networking.k8s.io", "v1", "httproutes", NamespaceResourceScope, spec: Value, status: RouteStatus);
foreign_kind!(TLSRoute, "gateway.networking.k8s.io", "v1", "tlsroutes", NamespaceResourceScope, spec: Value, status: RouteStatus);
foreign_kind!(TCPRoute, "gateway.networking.k8s.io", "v1alpha2", "tcproutes", NamespaceResourceScope, spec: Value, status: RouteStatus);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct RouteStatus {
    pub parents: Vec<RouteParentStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RouteParentStatus {
    pub parent_ref: ParentRef,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ParentRef {
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: String,
    pub section_name: Option<String>,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ReleaseSpec {
    pub values: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReleaseStatus {
    pub observed_generation: Option<i64>,
    pub conditions: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DefinitionSpec {
    pub application: DefinedApplication,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DefinedApplication {
    pub kind: String,
    /// The JSON schema of its chart's values, as text.
    #[serde(rename = "openAPISchema")]
    pub schema: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct VmiSpec {
    domain: Value,
    networks: Vec<Value>,
}

impl VmiSpec {
    /// The binding of its pod network, if that puts the guest behind a NAT in its pod.
    pub(super) fn hiding_binding(&self) -> Option<&'static str> {
        let network =
            self.networks.iter().find(|it| it["pod"].is_object() || it["multus"]["default"] == true)?;
        let interfaces = self.domain["devices"]["interfaces"].as_array()?;
        let interface = interfaces.iter().find(|it| it["name"] == network["name"])?;
        ["masquerade", "passt", "slirp"].into_iter().find(|&binding| {
            [binding.into(), format!("{binding}Binding")].iter().any(|field| interface[field].is_object())
                || interface["binding"]["name"] == binding
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VmiStatus {
    pub node_name: Option<String>,
    pub migration_state: Option<MigrationState>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MigrationState {
    pub source_pod: Option<String>,
    pub target_pod: Option<String>,
    pub target_node: Option<String>,
    pub target_node_domain_ready_timestamp: Option<String>,
    pub failed: bool,
}
