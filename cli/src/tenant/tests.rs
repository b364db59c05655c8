use clap::Parser;
use serde_json::{Value, from_value, json};

use super::primary::other_primaries;
use crate::{
    Arguments, Command,
    change::{Action, Step},
    holding::Inventory,
};

fn command(line: &str) -> Command {
    Arguments::try_parse_from(["kubectl-mooring"].into_iter().chain(line.split(' '))).unwrap().command
}

fn metadata(name: &str, uid: &str) -> Value {
    json!({ "namespace": "t", "name": name, "uid": uid })
}

impl Inventory {
    fn with_application(mut self, kind: &str, name: &str, service: &str, ports: &[u16]) -> Self {
        let mut metadata = metadata(service, service);
        metadata["labels"] = json!({
            "apps.cozystack.io/application.group": "apps.cozystack.io",
            "apps.cozystack.io/application.kind": kind,
            "apps.cozystack.io/application.name": name,
            "internal.cozystack.io/tenantresource": "true",
        });
        let ports: Vec<_> = ports.iter().map(|port| json!({ "port": port })).collect();
        self.services.push(from_value(json!({ "metadata": metadata, "spec": { "ports": ports } })).unwrap());
        self
    }

    /// An attachment of the VM `web`, with a minted claim `NAME-x`.
    fn with_attachment(mut self, name: &str, family: &str, load_balancer: Value) -> Self {
        let spec = json!({
            "applicationRef": { "kind": "VMInstance", "name": "web" },
            "endpoint": { "serviceName": "vm-web" },
            "loadBalancer": load_balancer,
        });
        self.attachments.push(from_value(json!({ "metadata": metadata(name, name), "spec": spec })).unwrap());
        let mut claim = metadata(&format!("{name}-x"), &format!("{name}-x"));
        claim["ownerReferences"] = json!([{ "apiVersion": "v1", "kind": "EndpointAttachment", "name": name, "uid": name, "controller": true }]);
        self.claims.push(from_value(json!({ "metadata": claim, "spec": { "family": family } })).unwrap());
        self
    }
}

fn namespace() -> Inventory {
    Inventory::default()
        .with_application("VMInstance", "web", "vm-web", &[])
        .with_application("VMInstance", "old", "vm-old", &[22])
        .with_application("VMInstance", "db", "vm-db", &[])
        .with_application("Postgres", "db", "db-rw", &[5432])
        .with_application("Postgres", "db", "db-ro", &[5432])
        .with_attachment("a", "IPv4", json!({ "method": "PortList", "ports": [22, 80], "egress": "Primary" }))
}

fn attach(line: &str) -> Result<Vec<Value>, String> {
    let Command::Attach(attach) = command(&format!("attach {line}")) else { unreachable!() };
    let (_, steps) = attach.plan(&namespace(), "t").map_err(|error| error.to_string())?;
    Ok(steps.iter().filter_map(Step::outcome).map(|mut it| it["spec"]["loadBalancer"].take()).collect())
}

#[test]
fn a_port_that_the_endpoint_lacks_is_still_opened() {
    let extra = json!([{ "protocol": "UDP", "port": 53 }, { "protocol": "TCP", "port": 80 }]);
    let wanted = json!({ "method": "PortList", "ports": [22], "extraPorts": extra });
    assert_eq!(attach("b --new --to old --port 80,22,UDP/53,22").unwrap(), [wanted]);
}

fn after(inventory: &Inventory, line: &str) -> String {
    let (change, ports) = match command(line) {
        Command::Open(ports) => (super::Change::Open, ports),
        Command::Close(ports) => (super::Change::Close, ports),
        _ => unreachable!(),
    };
    let mut outcome = ports.plan(change, inventory, "t").unwrap().1[0].outcome().unwrap();
    super::settings::filter(&from_value(outcome["spec"]["loadBalancer"].take()).unwrap()).describe_ports()
}

#[test]
fn narrowing_a_remapped_port_keeps_its_target() {
    let remapped = json!({ "method": "PortList", "extraPorts": [{ "port": 2222, "targetPort": 22 }] });
    let inventory = namespace().with_attachment("b", "IPv4", remapped);
    assert_eq!(after(&inventory, "open b --port 2222@192.0.2.0/24"), "tcp/2222:22@192.0.2.0/24,echo");
    assert_eq!(after(&inventory, "open b --port 2222:23"), "tcp/2222:23,echo");
}

#[test]
fn a_port_that_a_service_has_in_two_protocols_opens_and_closes_in_one() {
    let mut inventory =
        namespace().with_attachment("b", "IPv4", json!({ "method": "PortList", "ports": [443] }));
    let ports = json!([{ "port": 443 }, { "port": 443, "protocol": "UDP" }]);
    inventory.services[0].spec = from_value(json!({ "ports": ports })).unwrap();
    assert_eq!(after(&inventory, "close b --port udp/443"), "tcp/443,echo");
    assert_eq!(after(&inventory, "close b --port 443"), "udp/443,echo");
}

#[test]
fn other_tools_spellings_mean_the_same() {
    assert_eq!(
        attach("b --new --to vm/Web --port 53/udp,8000-8010/TCP --timeout 0").unwrap(),
        attach("b --new --to VMInstance/web --port udp/53,8000-8010 --timeout 0s").unwrap()
    );
    assert_eq!(attach("a --to vm-web --port 22,80").unwrap().len(), 0);
}

#[test]
fn attaching_again_changes_nothing_unless_told_to() {
    assert_eq!(attach("a --to web --port 80,22").unwrap(), [(); 0].map(|()| Value::Null));
    let wanted = json!({ "method": "WholeIP", "egress": "Primary" });
    assert_eq!(attach("a --to web --whole-ip --overwrite").unwrap(), [wanted]);
}

#[test]
fn a_doubtful_attach_is_refused_with_its_fix() {
    for (line, fix) in [
        ("a --to web --port 22", "--overwrite"),
        ("a --to old --port 22", "mooring move"),
        ("typo --to web --port 22", "reserve it first"),
        ("192.0.2.1 --new --to web --port 22", "give --new a name"),
        ("b --new --to wbe --port 22", "VMInstance/web"),
        ("b --new --to db --port 22", "Postgres/db or VMInstance/db"),
        ("b --new --to postgres/db --load-balance", "--service: db-rw, db-ro"),
        ("b --new --to postgres/db --service db-rw --load-balance --port 80", "choose among 5432"),
    ] {
        let error = attach(line).unwrap_err();
        assert!(error.contains(fix), "{line}: {error}");
    }
}

#[test]
fn a_minted_claim_has_another_owner_before_its_attachment_goes() {
    let (Command::Move(command), inventory) = (command("move a --to VMInstance/db"), namespace()) else {
        unreachable!()
    };
    let replacement = command.plan(&inventory, "t").unwrap();
    let [protect, delete, free] = &replacement.removal[..] else { panic!("{:?}", replacement.removal) };
    let Action::Interim(patch) = &protect.action else { panic!("{protect:?}") };
    let owners = &patch["metadata"]["ownerReferences"];
    assert_eq!([&owners[0]["uid"], &owners[1]["uid"]], ["a", "a-x"]);
    assert_eq!(delete.action, Action::Delete);
    assert_eq!(free.outcome().unwrap()["metadata"].get("ownerReferences"), None);
    let kept = json!({ "claimName": "a-x", "method": "PortList", "ports": [22, 80], "egress": "Primary" });
    assert_eq!(json!(replacement.new.spec.load_balancer), kept);
}

#[test]
fn a_claim_that_another_attachment_names_is_not_released() {
    let inventory = namespace().with_attachment("b", "IPv4", json!({ "claimName": "a-x" }));
    let Command::Detach(detach) = command("detach b --release") else { unreachable!() };
    let holding = inventory.find(&"b".parse().unwrap(), "t").unwrap();
    assert!(detach.plan(&inventory, &holding).unwrap_err().to_string().contains("attachment/a also names"));
}

#[test]
fn a_new_primary_demotes_only_those_of_its_family() {
    let inventory = namespace()
        .with_attachment("six", "IPv6", json!({ "method": "WholeIP", "egress": "Primary" }))
        .with_attachment("b", "IPv4", json!({ "method": "WholeIP" }));
    let chosen = inventory.find(&"b".parse().unwrap(), "t").unwrap();
    assert_eq!(other_primaries(&inventory, &chosen), [&inventory.attachments[0]]);
}

impl Inventory {
    /// An attachment of the VM `web` whose claim is bound. Each is younger than the last.
    fn with_bound(self, name: &str, delivery: &str, egress: &str, addresses: &[&str]) -> Self {
        let mut all = self.with_attachment(name, "Dual", json!({ "method": "WholeIP", "egress": egress }));
        let created = json!(format!("2026-01-01T00:00:{:02}Z", all.attachments.len()));
        let attachment = all.attachments.last_mut().unwrap();
        attachment.metadata.creation_timestamp = from_value(created).unwrap();
        attachment.status = from_value(json!({ "delivery": delivery })).unwrap();
        let addresses: Vec<_> = addresses.iter().map(|it| json!({ "name": "ip", "address": it })).collect();
        all.claims.last_mut().unwrap().status = from_value(json!({ "addresses": addresses })).unwrap();
        all
    }
}

/// The netplan settings of the guest's interface.
fn guest_config(inventory: &Inventory, name: &str) -> Result<Value, String> {
    let Command::GuestConfig(config) = command(&format!("guest-config {name}")) else { unreachable!() };
    let guest = config.find(inventory, "t").map_err(|error| error.to_string())?;
    let read = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap();
    let mut netplan = read(&guest.netplan());
    assert_eq!(read(read(&guest.cloud_init())["write_files"][0]["content"].as_str().unwrap()), netplan);
    Ok(netplan["network"]["ethernets"]["enp1s0"].take())
}

#[test]
fn a_guest_is_configured_with_all_its_routed_addresses_by_any_of_its_names() {
    let inventory = Inventory::default()
        .with_bound("nat", "Translated", "Auto", &["203.0.113.1"])
        .with_bound("old", "Routed", "Auto", &["192.0.2.9", "2001:db8:7::/64"])
        .with_bound("new", "Routed", "Auto", &["192.0.2.1", "2001:db8::5"]);
    for name in ["web", "vm/web", "nat", "attachment/new", "192.0.2.1", "2001:db8:7::/64", "2001:db8:7::99"] {
        let settings = guest_config(&inventory, name).unwrap();
        assert_eq!(
            settings["addresses"],
            json!(["192.0.2.1/32", "192.0.2.9/32", "2001:db8::5/128"]),
            "{name}"
        );
        assert_eq!((&settings["dhcp4"], &settings["routes"][0]["from"]), (&json!(true), &json!("192.0.2.9")));
        assert_eq!(settings["routes"].as_array().unwrap().last().unwrap()["via"], "fe80::1");
    }
    for (name, words) in
        [("pod/web", "has no address"), ("2001:db8:8::1", "has no address"), ("2001:db8::1/64", "host bits")]
    {
        assert!(guest_config(&inventory, name).unwrap_err().contains(words), "{name}");
    }
}

#[test]
fn a_guests_own_flows_leave_as_its_attachments_egress_says() {
    for (translated, older, newer, source) in [
        ("Auto", "Auto", "Primary", json!("192.0.2.2")),
        ("Auto", "Never", "Auto", json!("192.0.2.2")),
        ("Auto", "Never", "Never", Value::Null),
        ("Primary", "Auto", "Auto", Value::Null),
    ] {
        let inventory = Inventory::default()
            .with_bound("nat", "Translated", translated, &["203.0.113.1"])
            .with_bound("old", "Routed", older, &["192.0.2.1"])
            .with_bound("new", "Routed", newer, &["192.0.2.2"]);
        assert_eq!(guest_config(&inventory, "web").unwrap()["routes"][0]["from"], source);
    }
}

#[test]
fn a_prefix_needs_no_address_and_a_translated_address_no_configuration() {
    let only = |delivery, address| Inventory::default().with_bound("x", delivery, "Auto", &[address]);
    let settings = guest_config(&only("Routed", "2001:db8:7::/56"), "web");
    assert_eq!(settings, Ok(json!({ "dhcp4": true, "accept-ra": true })));
    assert!(
        guest_config(&only("Translated", "203.0.113.1"), "web").unwrap_err().contains("no routed address")
    );
}

#[test]
fn a_route_needs_no_choice_of_service_and_no_service_at_all() {
    let spec = |to: &str| {
        let line = format!("attach --hostname api.example --route paths --to {to}");
        let Command::Attach(attach) = command(&line) else { unreachable!() };
        let (_, steps) = attach.plan(&namespace(), "t").ok()?;
        Some(steps[0].outcome()?["spec"].take())
    };
    for (to, kind, name) in [("postgres/db", "Postgres", "db"), ("Console/ui", "Console", "ui")] {
        let spec = spec(to).unwrap();
        assert_eq!(
            spec["applicationRef"],
            json!({ "group": "apps.cozystack.io", "kind": kind, "name": name })
        );
        assert_eq!(spec["endpoint"], json!({ "routeName": "paths" }));
    }
    assert_eq!([spec("ui"), spec("pod/ui"), spec("db")], [None, None, None]);
}
