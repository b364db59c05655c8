//! The programs' size and time on this kernel, which `test-kernels` prints with and without a hardened JIT.

use std::time::Duration;

use aya::programs::{TestRun, TestRunOptions};
use itertools::Itertools;
use lab::traffic::packet::Packet;
use mooring_ebpf::Program;

use crate::{
    cast::{Cast, Holding},
    rig::each_family,
};

const RUNS: usize = 2001;
const REDIRECT: u32 = 7;

#[test]
#[ignore = "a measurement, for test-kernels"]
fn of_an_established_flow() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        for (program, packet) in [
            (Program::UplinkIngress, Packet::udp((peer, 4000), (public, 53), b"?")),
            (Program::BackendIngress, Packet::udp((backend, 53), (peer, 4000), b"!")),
        ] {
            let (classifier, (frame, context)) = (rig.program(program), rig.input(program, &packet.bytes()));
            let run = |_| -> Duration {
                let (data_in, ctx_in) = (Some(&frame[..]), Some(bytemuck::cast_slice(&context)));
                let result =
                    classifier.test_run(TestRunOptions { data_in, ctx_in, ..TestRunOptions::new() }).unwrap();
                assert_eq!(result.return_value, REDIRECT);
                result.duration
            };
            let median = (0..RUNS).map(run).sorted().nth(RUNS / 2).unwrap();
            let info = classifier.info().unwrap();
            let (bytes, verified) = (info.size_jitted(), info.verified_instruction_count().unwrap());
            println!(
                "{program:?} to or from {peer}: {median:?}, {bytes} bytes of code, {verified} instructions verified"
            );
        }
    });
}
