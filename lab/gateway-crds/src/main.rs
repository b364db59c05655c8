//! Prints the Gateway API's CRDs as a JSON array.
//!
//! They have every field of the published ones, but the crate's types keep none of their defaults and CEL rules.

use gateway_api::apis::{experimental, standard};
use kube::CustomResourceExt;

fn main() {
    let mut grants = experimental::referencegrants::ReferenceGrant::crd();
    // The published CRD serves this version too, and Traefik reads it.
    grants.spec.versions[0].name = "v1beta1".into();
    let mut crds = [
        experimental::gatewayclasses::GatewayClass::crd(),
        experimental::gateways::Gateway::crd(),
        experimental::grpcroutes::GrpcRoute::crd(),
        experimental::httproutes::HttpRoute::crd(),
        experimental::tcproutes::TcpRoute::crd(),
        experimental::tlsroutes::TlsRoute::crd(),
        standard::backendtlspolicies::BackendTlsPolicy::crd(),
        grants,
    ];
    for crd in &mut crds {
        // The API server takes no CRD in a group under k8s.io without it.
        let approval = ("api-approved.kubernetes.io".into(), "unapproved, made for tests".into());
        crd.metadata.annotations = Some([approval].into());
    }
    // The published CRDs store no null.
    println!("{}", serde_json::json!(crds).to_string().replace(r#""nullable":true"#, r#""nullable":false"#));
}
