//! The EndpointSlices of a pod's Service, by which kube-proxy and other announcers find the pod.

use mooring_api::{Family, keys::annotation};
use serde_json::json;

use crate::{
    decision::{Context, Plan},
    index::{Pod, Row, SLICE_MANAGER, SLICE_SERVICE, Service, Slice, digest},
};

pub(super) fn update(cx: &Context, service: &Row<Service>, pod: &Row<Pod>, plan: &mut Plan) {
    let ports =
        service.ports.iter().map(|it| json!({ "name": it.name, "protocol": it.protocol, "port": it.port }));
    let ports: Vec<_> = ports.collect();
    for &family in &service.families {
        let endpoints = pod.ips.iter().filter(|&&ip| Family::of(ip) == family && !pod.host_network).map(|ip| {
            json!({
                "addresses": [ip],
                "conditions": { "ready": pod.ready },
                "nodeName": pod.node,
                "targetRef": { "kind": "Pod", "namespace": pod.meta.key.namespace(), "name": pod.meta.key.name(), "uid": pod.meta.uid },
            })
        });
        let mut slice =
            json!({ "addressType": family, "ports": ports, "endpoints": endpoints.collect::<Vec<_>>() });
        let wanted = digest(slice.to_string());
        let key = service.meta.key.sibling(&format!("{}-{family}", service.meta.key.name()).to_lowercase());
        slice["metadata"] = json!({
            "name": key.name(),
            "labels": { SLICE_SERVICE: service.meta.key.name(), SLICE_MANAGER: "mooring.local.sdn.cozystack.io" },
            "annotations": { annotation::DIGEST: wanted },
            "ownerReferences": [service.as_controller()],
        });
        match cx.index.slices.get(&key) {
            None => _ = plan.create_whole::<Slice>(key.namespace(), slice),
            Some(present) if present.digest.as_deref() != Some(&wanted) => _ = plan.patch(present, slice),
            Some(_) => {}
        }
    }
}
