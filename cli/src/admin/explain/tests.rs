use mooring_api::{inspect::Mapping, nat::Problem};

use super::*;
use crate::admin::fixtures::{ip, mapping, nat_map, report, service};

/// The subject and reason of each link that is not plainly well.
fn faults(change: impl FnOnce(&mut ServingNode), connection: Connection) -> Vec<String> {
    let service = service();
    let maps = [nat_map()];
    let desired = drift::desired(&maps).next().unwrap();
    let mut serving = ServingNode { desired, report: Some(report()), actual: Ok(Some(mapping())) };
    change(&mut serving);
    let facts = Facts {
        address: Some(mapping().address),
        holding: Some(Holding { claim: None, attachment: None, service: Some(&service) }),
        record: None,
        showing: vec![&service],
        serving: Some(serving),
        is_tenant: false,
    };
    let findings = chain::walk(&facts, connection).into_iter();
    findings.filter_map(|it| Some(format!("{:?} {}: {}", it.state, it.subject, it.reason?))).collect()
}

#[test]
fn a_connection_is_checked_against_the_kernels_filter() {
    for (from, port, expected) in [
        (Some("192.0.2.255"), Some("81"), None),
        (Some("::ffff:192.0.2.1"), None, None),
        (None, Some("TCP/80"), None),
        (Some("192.0.2.1"), Some("82"), Some("PortClosed")),
        (Some("192.0.2.1"), Some("udp/80"), Some("PortClosed")),
        (None, Some("ping"), Some("PortClosed")),
        (Some("192.0.3.0"), Some("80"), Some("SourceDenied")),
        (Some("2001:db8::1"), Some("80"), Some("WrongFamily")),
    ] {
        let connection = Connection {
            from: from.map(|it| parse_address(it).unwrap()),
            target: port.map(|it| it.parse().unwrap()),
        };
        let expected = Vec::from_iter(expected.map(|reason| format!("Broken Call: {reason}")));
        assert_eq!(faults(|_| (), connection), expected, "{from:?} {port:?}");
    }
}

#[test]
fn only_the_first_broken_link_is_named() {
    let connection = Connection { from: Some(ip("198.18.0.1")), target: None };
    let worst = Mapping { routed_to: None, announced_on: Vec::new(), leaves_by: None, ..mapping() };
    for (actual, expected) in [
        (None, "Broken Kernel: NotProgrammed"),
        (Some(worst.clone()), "Broken Route in: HostRouteMissing"),
        (Some(Mapping { routed_to: mapping().routed_to, ..worst }), "Broken Announcer: NotAnnounced"),
        (Some(Mapping { leaves_by: None, ..mapping() }), "Broken Route out: NoReturnRoute"),
    ] {
        assert_eq!(faults(|serving| serving.actual = Ok(actual), connection), [expected]);
    }
}

#[test]
fn a_problem_that_spares_the_address_is_only_a_warning() {
    let problem =
        Problem { reason: "ForwardingOff".into(), message: "the node does not forward IPv6".into() };
    let faults =
        faults(|serving| serving.report.as_mut().unwrap().problems.push(problem), Connection::default());
    assert_eq!(faults, ["Warning Node: ForwardingOff"]);
}
