//! QEMU in a VM's pod, on a tap that is bridged to the pod's interface, as under KubeVirt's bridge binding.

use std::{
    io::{BufRead, BufReader, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use lab::{
    Guest, PATIENCE, Process, blocking,
    network::{
        addresses::{Dual, PODS},
        ovn::MTU,
        sandbox::SHARED,
    },
    qemu::{Image, Kernel, Monitor, Tap},
};
use nix::{
    libc,
    sys::socket::{MsgFlags, bind, recv},
    time::clock_getcpuclockid,
    unistd::Pid,
};
use serde_json::{Value, json};
use socket2::{Domain, Type};

/// What every guest boots from.
pub(super) fn image() -> Result<Image> {
    Image::build(Kernel::cached(super::KERNEL)?, &[("/init", include_str!("init.sh"))])
}

/// One QEMU process. A VM's first boots the guest, and each later one waits for it to migrate in.
pub(super) struct Launcher {
    number: usize,
    monitor: Monitor,
    events: BufReader<UnixStream>,
    pid: u32,
    _process: Process,
}

impl Launcher {
    pub(super) fn start(image: &Image, vm: &Guest, interface: &str, number: usize) -> Result<Self> {
        let tap = Tap::new(vm, interface, number)?;
        let Dual { v4, v6 } = vm.addresses;
        let gateway = PODS.host(1);
        let settings = format!(
            "MTU={MTU} POD4={v4}/{} POD6={v6}/{} GATEWAY4={} GATEWAY6={}",
            PODS.v4.prefix_len(),
            PODS.v6.prefix_len(),
            gateway.v4,
            gateway.v6
        );
        let monitor = Monitor::new(vm, &tap.name);
        let events = format!("{SHARED}/{}.events", tap.name);
        let mut qemu = image.boot(&tap, &settings);
        qemu.args(monitor.arguments());
        qemu.args(["-qmp", &format!("unix:{events},server=on,wait=off")]).stdout(std::io::stderr());
        if number > 0 {
            qemu.args(["-incoming", &channel(number)]);
        }
        let process = vm.spawn(&mut qemu)?;
        let pid = process.id();
        let process = process.into();

        let mut events = blocking("QEMU listens", || vm.run(|| Ok(UnixStream::connect(&events)?)))?;
        events.set_read_timeout(Some(PATIENCE))?;
        writeln!(events, "{}", json!({"execute": "qmp_capabilities"}))?;
        let mut launcher = Self { number, monitor, events: BufReader::new(events), pid, _process: process };
        launcher.next(|message| message.get("return").is_some())?;
        Ok(launcher)
    }

    pub(super) fn migrate_to(&self, target: &Self) -> Result<()> {
        self.monitor.execute("migrate", json!({"uri": channel(target.number)})).map(drop)
    }

    /// Waits for an event such as `STOP` or `RESUME`, and gives QEMU's time for it.
    pub(super) fn time_of(&mut self, event: &str) -> Result<SystemTime> {
        let message =
            self.next(|message| message["event"] == event).context(format!("waiting for {event}"))?;
        let part = |unit: &str| message["timestamp"][unit].as_u64().context("QEMU's event has no time");
        let since_epoch =
            Duration::from_secs(part("seconds")?) + Duration::from_micros(part("microseconds")?);
        Ok(SystemTime::UNIX_EPOCH + since_epoch)
    }

    /// Reads the CPU time that it has used.
    pub(super) fn cpu_clock(&self) -> impl Fn() -> Result<Duration> + Send + use<> {
        let pid = Pid::from_raw(self.pid as i32);
        move || Ok(clock_getcpuclockid(pid)?.now()?.into())
    }

    fn next(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        loop {
            let mut line = String::new();
            ensure!(self.events.read_line(&mut line)? > 0, "QEMU has ended");
            let message = serde_json::from_str(&line)?;
            if is_wanted(&message) {
                return Ok(message);
            }
        }
    }
}

fn channel(number: usize) -> String {
    format!("unix:{SHARED}/migration-{number}")
}

/// What the target pod's interface saw of a switch-over.
pub(super) struct Activation {
    /// QEMU's first RARP went out.
    pub(super) rarp: SystemTime,
    /// OVN first delivered an IPv4 packet after that.
    pub(super) open: SystemTime,
}

pub(super) fn watch_activation(vm: &Guest, interface: &str) -> Result<JoinHandle<Result<Activation>>> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let socket = vm.socket(Domain::PACKET, Type::RAW, Some(every_protocol.into()))?;
    let link = vm.link_address(interface)?;
    bind(socket.as_raw_fd(), &link)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let guest = vm.addresses.v4;
    Ok(thread::spawn(move || {
        let first = |is_wanted: &dyn Fn(&[u8]) -> bool| {
            let mut frame = [0; 34];
            loop {
                recv(socket.as_raw_fd(), &mut frame, MsgFlags::empty())?;
                if is_wanted(&frame) {
                    return anyhow::Ok(SystemTime::now());
                }
            }
        };
        let has_type = |frame: &[u8], wanted: i32| frame[12..14] == (wanted as u16).to_be_bytes();
        let rarp = first(&|frame| has_type(frame, libc::ETH_P_RARP)).context("no RARP came")?;
        let to_guest = lab::network::addresses::octets(guest);
        let open = first(&|frame| has_type(frame, libc::ETH_P_IP) && frame[30..] == to_guest)?;
        Ok(Activation { rarp, open })
    }))
}
